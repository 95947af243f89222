"""/v1/files and /v1/batches, through OpenAI's client."""

import shutil
import stat

import openai
import pytest
from openai.types import Batch, CreateEmbeddingResponse, FileObject

from ferrule.api.batches import _refusal
from ferrule.config.settings import Settings
from tests.support.batches import SMALLEST, answers, as_jsonl, results_in, row, sampled_rows
from tests.support.server import Server, wait_until
from tests.support.updates import push, tensors_of

ENDED = ("completed", "failed", "cancelled")
SLOW = ("--cpu-threads", 1, "--max-running-requests", 2)
LONG = [row(n, prompt="Hi", max_tokens=150, ignore_eos=True, n=4) for n in range(5000)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two models and three tenants, each with 4 MB."""
    folder = tmp_path_factory.mktemp("batches")
    (folder / "config.yaml").write_text(
        f"models:\n  chat: {{model-path: {SMALLEST}}}\n"
        f"  vectors: {{model-path: {SMALLEST}, is-embedding: true}}\n"
    )
    flags = ("--config", folder / "config.yaml", "--tenant-keys", "a=key-a,b=key-b,c=key-c")
    storage = ("--file-storage-path", folder / "store", "--file-storage-size", "12M")
    with Server(None, *flags, *storage, *SLOW) as server:
        server.folder = folder / "store"
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.openai("key-a")


def upload(client, rows, **more):
    return client.files.create(file=("in.jsonl", as_jsonl(rows)), purpose="batch", **more)


def start(client, rows, endpoint="/v1/completions", **more):
    file_id = upload(client, rows).id
    return client.batches.create(
        input_file_id=file_id, endpoint=endpoint, completion_window="24h", **more
    )


def poll(client, batch, condition=lambda batch: batch.status in ENDED):
    return wait_until(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def download(client, file_id):
    return results_in(client.files.content(file_id).read())


def test_a_file_is_uploaded_listed_downloaded_and_deleted(client):
    data, name = b"\x00\xff\r\n--" * 50_000, '../é "x".jsonl'
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = client.files.create(file=(name, data), purpose="batch", expires_after=expiry)
    others = [upload(client, [b"{}"]).id for _ in range(3)]

    assert FileObject.model_validate(file.to_dict()) == client.files.retrieve(file.id)
    assert (file.bytes, file.filename[:4]) == (len(data), "../é")
    assert file.expires_at - file.created_at in (3599, 3600)
    assert client.files.content(file.id).read() == data
    assert [f.id for f in client.files.list(order="asc", limit=2)][-4:] == [file.id, *others]
    assert file.id not in [f.id for f in client.files.list(purpose="batch_output")]
    deleted = [client.files.delete(one.id).id for one in client.files.list(limit=1)]
    assert deleted[:4] == [*reversed(others), file.id]
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_a_batch_answers_as_the_server_does_and_keeps_its_errors_apart(client):
    rows = sampled_rows(40)
    bad = [b"{", row("chat", "/v1/chat/completions"), row("model", prompt="Hi", model="none")]
    created = start(client, [*rows[:5], *bad, *rows[5:]], metadata={"run": "1"})
    client.files.delete(created.input_file_id)

    batch = Batch.model_validate(poll(client, created).to_dict())

    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"run": "1"}, None)
    assert batch.request_counts.to_dict() == {"total": 43, "completed": 40, "failed": 3}
    assert batch.usage.output_tokens == sum(one["body"]["max_tokens"] for one in rows)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    results = download(client, batch.output_file_id)
    assert [one["custom_id"] for one in results] == [one["custom_id"] for one in rows]
    for given, result in zip(rows[:4], results, strict=False):
        body = given["body"] | {"seed": result.get("seed", given["body"]["seed"])}
        direct = client.completions.create(model="chat", prompt="", extra_body=body)
        assert direct.to_dict()["choices"] == result["response"]["body"]["choices"]
    errors = [one["error"] for one in download(client, batch.error_file_id)]
    assert [(error["line"], error["code"]) for error in errors] == [
        *((6, "invalid_json_line"), (7, "invalid_url"), (8, "model_not_found"))
    ]
    assert next(iter(client.batches.list(limit=1))).id == batch.id
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_the_description_has_each_method_of_a_path(server):
    reply = server.http.get("/openapi.json", headers={"Authorization": "Bearer key-a"})

    assert reply.json()["paths"]["/v1/batches"].keys() >= {"get", "post"}


def test_embeddings_go_to_the_model_that_makes_them(client):
    rows = [row(n, "/v1/embeddings", input=[f"Text {n}", "More"]) for n in range(3)]

    batch = poll(client, start(client, rows, "/v1/embeddings"))

    reply = download(client, batch.output_file_id)[2]["response"]["body"]
    direct = client.embeddings.create(model="vectors", input=["Text 2"], encoding_format="float")
    assert CreateEmbeddingResponse.model_validate(reply).data[0] == direct.data[0]
    assert batch.error_file_id is None


def test_a_cancelled_batch_keeps_its_finished_rows_and_others_pass_it(client):
    long = poll(client, start(client, LONG), lambda batch: batch.request_counts.completed)
    assert poll(client, start(client, sampled_rows(2))).status == "completed"

    assert client.batches.cancel(long.id).status in ("cancelling", "cancelled")
    batch = poll(client, long)

    ids = [one["custom_id"] for one in download(client, batch.output_file_id)]
    assert batch.status == client.batches.cancel(long.id).status == "cancelled"
    assert long.request_counts.completed <= len(ids) == batch.request_counts.completed < len(LONG)
    assert ids == sorted(ids)


def test_a_key_sees_only_its_own_and_other_users_see_nothing(server, client):
    batch = poll(client, start(client, sampled_rows(1)))
    other = server.openai("key-b")

    assert list(other.files.list()) == list(other.batches.list()) == []
    for call in (other.files.retrieve, other.files.content, other.files.delete):
        for file_id in (batch.input_file_id, batch.output_file_id):
            with pytest.raises(openai.NotFoundError):
                call(file_id)
    for call in (other.batches.retrieve, other.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(batch.id)
    with pytest.raises(openai.BadRequestError, match="No uploaded file"):
        other.batches.create(
            input_file_id=batch.input_file_id, endpoint="/v1/completions", completion_window="24h"
        )
    assert server.http.get("/v1/files").status_code == 401
    modes = {stat.S_IMODE(p.stat().st_mode) for p in (server.folder, *server.folder.rglob("*"))}
    assert modes == {0o600, 0o700}


def test_a_full_share_refuses_uploads_and_holds_a_batch_until_there_is_room(server, client):
    full = server.openai("key-c")
    filler = upload(full, [b"x" * 3_850_000])
    with pytest.raises(openai.APIStatusError, match="--file-storage-size") as refusal:
        upload(full, [b"x" * 200_000])
    batch = poll(full, start(full, sampled_rows(200, max_tokens=4)), lambda batch: batch.errors)

    assert refusal.value.status_code == 413
    assert (batch.status, batch.errors.data[0].code) == ("in_progress", "storage_full")
    assert upload(client, [b"x" * 200_000])
    full.files.delete(filler.id)
    batch = poll(full, batch)
    assert (batch.status, batch.errors) == ("completed", None)
    assert len(download(full, batch.output_file_id)) == 200


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, "file: "),
        ({"files": {"file": b"x"}}, "purpose: "),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "purpose: "),
        ({"files": {"file": b"x"}, "data": {"purpose": "x" * 2000}}, "more than 1024"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "each of them once"),
        ({"content": b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nx'}, "cut short"),
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(server, sent, problem):
    headers = {"Authorization": "Bearer key-b"}
    if "content" in sent:
        headers["Content-Type"] = "multipart/form-data; boundary=b"

    reply = server.http.post("/v1/files", headers=headers, **sent)

    assert reply.status_code == 400
    assert problem in reply.json()["message"]
    assert not list(server.folder.glob("files/upload-*"))


def test_a_batch_outlasts_its_worker_and_its_server_and_runs_on_one_at_a_time(tmp_path):
    flags = ("--file-storage-path", tmp_path / "store", "--api-key", "key", *SLOW)
    asked = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True, "logprobs": 0}

    def get_further(client, batch):
        least = client.batches.retrieve(batch.id).request_counts.completed + 10
        return poll(client, batch, lambda batch: batch.request_counts.completed >= least)

    with Server(SMALLEST, *flags) as first, Server(SMALLEST, *flags) as second:
        client, heir = first.openai("key"), second.openai("key")
        batch = get_further(client, start(client, [row(n, **asked) for n in range(20_000)]))
        with pytest.raises(openai.InternalServerError, match="Another process is using"):
            heir.batches.list()
        assert second.metric("generation_tokens_total") == 0
        first.worker.kill()
        before = get_further(client, batch).request_counts.completed
        first.process.kill()

        wait_until(lambda: second.metric("generation_tokens_total"))  # with no call to wake it
        heir.batches.cancel(get_further(heir, batch).id)
        batch = poll(heir, batch)
        results = download(heir, batch.output_file_id)

        ids = [one["custom_id"] for one in results]
        assert ids == sorted({*ids})
        assert before + 10 <= len(ids) == batch.request_counts.completed
        assert batch.request_counts.failed == 0
        some = results[:: 1 + len(results) // 20]
        again = start(heir, [row(one["custom_id"], **asked, seed=one["seed"]) for one in some])
        assert answers(download(heir, poll(heir, again).output_file_id)) == answers(some)


@pytest.mark.full
def test_a_batch_waits_for_its_own_settings_and_key(tmp_path):
    flags = ("--file-storage-path", tmp_path / "store", *SLOW)
    with Server(SMALLEST, *flags, "--api-key", "key") as server:
        client = server.openai("key")
        batch = poll(client, start(client, LONG), lambda batch: batch.request_counts.completed)
        server.process.terminate()
        assert server.process.wait(60) == 0
    with Server(SMALLEST, *flags) as server:
        assert list(server.openai().batches.list()) == list(server.openai().files.list()) == []
        assert server.metric("generation_tokens_total") == 0
    with Server(SMALLEST, *flags, "--api-key", "new", "--kv-cache-dtype", "fp8") as server:
        client = server.openai("new")
        waiting = client.batches.retrieve(batch.id)
        assert (waiting.status, waiting.errors.data[0].code) == ("in_progress", "model_changed")
        client.batches.cancel(batch.id)
        results = download(client, poll(client, batch).output_file_id)
        assert len(results) == waiting.request_counts.completed >= batch.request_counts.completed
        assert server.metric("generation_tokens_total") == 0


def test_a_batch_keeps_no_row_of_other_weights_and_an_update_does_not_wait_for_it(tmp_path):
    asked = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "logprobs": 0, "seed": 1}
    name, tensor = max(tensors_of(SMALLEST).items())
    with Server(SMALLEST, "--file-storage-path", tmp_path / "store", *SLOW) as server:
        client, rows = server.openai(), [row(n, **asked) for n in range(5000)]
        batch = poll(client, start(client, rows), lambda batch: batch.request_counts.completed)
        server.post("/pause_generation", mode="retract")
        push(server, {name: -tensor}).raise_for_status()
        server.post("/continue_generation")

        def waits(batch):
            return batch.errors and "the checkpoint changed" in batch.errors.data[0].message

        before = poll(client, batch, waits).request_counts.completed
        server.post("/update_weights_from_disk", model_path=str(SMALLEST))
        poll(client, batch, lambda batch: batch.request_counts.completed > before + 2)
        seen = len(server.log)
        server.post("/update_weights_from_disk", model_path=str(SMALLEST))
        wait_until(lambda: "The weights are being updated" in server.log[seen:])
        client.batches.cancel(batch.id)
        batch = poll(client, batch)

        choices = [choices for _, choices in answers(download(client, batch.output_file_id))]
        assert choices == [server.post("/v1/completions", **asked)["choices"]] * len(choices)
        assert batch.request_counts.failed == 0


def test_a_folder_that_cannot_be_made_costs_only_these_routes(tmp_path):
    home = shutil.copy(__file__, tmp_path / "home")  # not even root can make a folder in a file
    with Server(SMALLEST, "--file-storage-path", home / "store", *SLOW) as server:
        with pytest.raises(openai.InternalServerError, match="--file-storage-path"):
            upload(server.openai(), [b"{}"])
        assert server.post("/v1/completions", prompt="Hi")["choices"]


@pytest.mark.parametrize(
    ("address", "options", "refusal"),
    [
        ("127.0.0.1", {}, None),
        ("0.0.0.0", {}, "need a key"),
        ("0.0.0.0", {"admin_api_key": "key"}, "need a key"),
        ("0.0.0.0", {"api_key": "key"}, None),
        ("0.0.0.0", {"open_admin_routes": True}, None),
        ("127.0.0.1", {"file_storage_size": 0}, "is 0"),
    ],
)
def test_off_loopback_files_need_a_key(address, options, refusal):
    found = _refusal(Settings(model_path="m", **options), address)

    assert refusal in found if refusal else found is None
