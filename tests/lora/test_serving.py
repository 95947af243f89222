"""Adapters on a real server: by each name in each dialect, loaded and unloaded, and restored."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from ferrule import Engine
from ferrule.engine.process import WorkerProcess
from ferrule.protocol.controls import Prepare
from ferrule.utils.errors import BadRequest, StartError
from tests.support.adapters import write_adapter
from tests.support.crowd import outputs, seeded
from tests.support.server import Server, events, is_gone, wait_until

PROMPT = list(range(100, 140))
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(root / str(seed), tiny_llama, seed, size=1) for seed in range(2)]


@pytest.fixture(scope="module")
def server(tiny_llama, folders):
    flags = "--served-model-name", "base:Q4", "--admin-api-key", "admin", "--cpu-threads", 1
    adapters = "--lora-paths", f"sql={folders[0]}", f"chat={folders[1]}", "--max-loras-per-batch", 1
    with Server(tiny_llama, *flags, *adapters) as server:
        yield server


def generate(server, adapter, tokens=8):
    return server.post("/generate", **seeded(PROMPT, 1, tokens, lora_path=adapter))


def admin(server, verb, name, path=None):
    body = {"lora_name": name} | ({"lora_path": str(path)} if path else {})
    return server.http.post(f"/{verb}_lora_adapter", json=body, headers=ADMIN)


def refusal(server, **fields):
    reply = server.http.post("/generate", json=seeded(PROMPT, 1) | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["message"]


@pytest.mark.parametrize(
    ("route", "body", "text"),
    [
        ("/v1/chat/completions", CHAT, lambda r: r["choices"][0]["message"]["content"]),
        ("/v1/completions", {"prompt": "Hi", "temperature": 0}, lambda r: r["choices"][0]["text"]),
        ("/v1/messages", CHAT, lambda r: r["content"][0]["text"]),
        (
            "/v1/responses",
            {"input": "Hello", "max_output_tokens": 8, "temperature": 0},
            lambda r: r["output"][0]["content"][0]["text"],
        ),
        ("/generate", seeded("Hi", 0), lambda r: r["text"]),
        (
            "/v1/score",
            {"query": "Is it", "items": [" true"], "label_token_ids": [100]},
            lambda r: r["scores"][0][0],
        ),
    ],
)
def test_each_dialect_chooses_an_adapter(server, route, body, text):
    def ask(**fields):
        return text(server.post(route, **body, **fields))

    sql = ask(lora_path="sql")
    assert sql == ask(model="sql") == ask(model="base:Q4:sql") == ask(model="any:sql")
    assert sql == ask(model="base:Q4:sql", lora_path="chat")
    assert len({sql, ask(lora_path="chat"), ask(model="base:Q4")}) == 3


def test_a_batch_names_an_adapter_for_each_prompt(server):
    names, before = ["sql", None, "chat"], server.metric("lora_requests_total", lora_name="sql")
    batch = server.post("/generate", **seeded([PROMPT] * 3, 1, lora_path=names))

    assert outputs(batch) == outputs([generate(server, name) for name in names])
    assert server.metric("lora_requests_total", lora_name="sql") == before + 2
    assert "lora_path: No adapter named 'nope'" in refusal(server, lora_path="nope")
    assert "model: No adapter named 'nope'" in refusal(server, model="base:Q4:nope")


def test_the_models_and_the_plan_list_the_adapters(server, folders):
    _, sql, chat = server.http.get("/v1/models").json()["data"]
    plan = server.http.get("/server_info").json()["plan"]

    assert (sql["id"], sql["root"], sql["parent"]) == ("sql", str(folders[0]), "base:Q4")
    assert server.http.get("/v1/models/chat").json() == chat
    assert server.http.get("/v1/models/base:Q4:nope").status_code == 404
    assert plan["limits"]["adapter_rank"] == {"value": 4, "set_by": "--max-lora-rank"}
    assert plan["memory_bytes"]["adapters"] > 0
    assert server.metric("num_loaded_loras") == 2


def test_a_load_needs_the_admin_key_a_free_name_and_an_adapter(server, folders, tiny_llama):
    body = {"lora_name": "x", "lora_path": str(folders[0])}
    assert server.http.post("/load_lora_adapter", json=body).status_code == 401
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "sql"}).status_code == 401
    for arguments, message in [
        (("load", "sql", folders[1]), "in use"),
        (("load", "base:Q4", folders[1]), "in use"),
        (("load", "a\nb", folders[1]), "printable"),
        (("load", "x", tiny_llama), "adapter_config.json"),
        (("load", "x", folders[0] / "missing"), "no folder"),
        (("unload", "x"), "No adapter named 'x'"),
    ]:
        reply = admin(server, *arguments)
        assert (reply.status_code, reply.json()["success"]) == (400, False)
        assert message in reply.json()["error_message"]
        assert list(reply.json()["loaded_adapters"]) == ["sql", "chat"]


def test_a_new_adapter_under_an_old_name_finds_nothing_in_the_cache(server, folders, tmp_path):
    for source, twin in zip(folders, ("sql", "chat"), strict=True):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
        assert admin(server, "load", "new", tmp_path).json()["success"]
        first, second = generate(server, "new"), generate(server, "new")
        assert "new" not in admin(server, "unload", "new").json()["loaded_adapters"]

        assert outputs([first, second]) == outputs([generate(server, twin)]) * 2
        assert [reply["meta_info"]["cached_tokens"] for reply in (first, second)] == [0, 32]
    assert "No adapter named 'new'" in refusal(server, model="new")  # and not the base's answer


def test_an_unload_waits_for_the_requests_of_its_adapter(server, folders):
    admin(server, "load", "leaving", folders[0])
    worker = server.worker
    with ThreadPoolExecutor() as pool:
        worker.suspend()
        try:
            running = pool.submit(generate, server, "leaving", 30)
            wait_until(lambda: server.metric("lora_num_reqs", lora_name="leaving"))
            unloading = pool.submit(admin, server, "unload", "leaving")
            wait_until(lambda: server.metric("num_loaded_loras") == 2)
            assert "being unloaded" in refusal(server, lora_path="leaving")
            assert not unloading.done()
        finally:
            worker.resume()

    assert unloading.result().json()["success"]
    assert outputs([running.result()]) == outputs([generate(server, "sql", 30)])


def test_a_restart_restores_the_adapters_and_refuses_one_that_changed(server, folders, tmp_path):
    admin(server, "load", "kept", folders[1])
    admin(server, "load", "changed", shutil.copytree(folders[0], tmp_path / "changed"))
    shutil.copytree(folders[1], tmp_path / "changed", dirs_exist_ok=True)
    expected = [generate(server, name, 200) for name in ("kept", "sql")]
    assert outputs([generate(server, "changed", 200)]) == outputs(expected[1:])
    worker, lines = server.worker, []
    body = seeded(PROMPT, 1, 200, lora_path="kept", stream=True)

    with server.http.stream("POST", "/generate", json=body) as reply:
        for line in reply.iter_lines():
            if not lines:
                worker.kill()
            lines.append(line)

    assert outputs([events(lines)[-1], generate(server, "sql", 200)]) == outputs(expected)
    assert server.metric("num_worker_restarts_total") == 1
    assert "'changed' could not be restored" in refusal(server, lora_path="changed")
    assert admin(server, "load", "changed", tmp_path / "changed").json()["success"]
    assert outputs([generate(server, "changed", 200)]) == outputs(expected[:1])
    assert all(admin(server, "unload", name).is_success for name in ("kept", "changed"))


@pytest.mark.full
def test_a_sleeping_model_loads_adapters_and_wakes_with_them(tiny_llama, folders, tmp_path):
    with Server(tiny_llama, "--enable-lora", "--sleep-after", 0.5, "--cpu-threads", 1) as server:
        wait_until(lambda: "is asleep" in server.log)
        assert admin(server, "load", "a", folders[0]).is_success
        assert admin(server, "load", "b", shutil.copytree(folders[1], tmp_path / "b")).is_success
        expected, worker = generate(server, "a"), server.worker
        shutil.rmtree(tmp_path / "b")
        wait_until(lambda: is_gone(worker))

        assert "'b' could not be restored" in refusal(server, lora_path="b")
        assert outputs([generate(server, "a")]) == outputs([expected])


def test_copies_load_an_adapter_all_or_none(tiny_llama, folders, monkeypatch):
    control, seen = WorkerProcess.control, []

    def second_copy_lacks_the_folder(worker, sent):
        seen.append(sent)
        if len(seen) == 2:
            sent = Prepare(replace(sent.change, folder=os.devnull))
        return control(worker, sent)

    monkeypatch.setattr(WorkerProcess, "control", second_copy_lacks_the_folder)
    options = {"enable_lora": True, "max_host_loras": 1, "dp_size": 2, "cpu_threads": 1}
    with Engine(tiny_llama, device="cpu", **options) as engine:
        with pytest.raises(BadRequest, match="'a' cannot be loaded"):
            engine.load_lora_adapter("a", folders[0])
        # There is room for one, so this shows that the first copy has not kept the other.
        assert engine.load_lora_adapter("b", folders[1])["loaded_adapters"] == {
            "b": str(folders[1])
        }
        body = seeded(PROMPT, 1, lora_path="b")
        first, second = outputs([engine.generate(**body, routed_dp_rank=n) for n in range(2)])
        assert first == second != outputs([engine.generate(**seeded(PROMPT, 1))])[0]
        chats, greedy = (
            [[{"role": "user", "content": "Hi"}]] * 2,
            {"temperature": 0, "max_tokens": 2},
        )
        tuned, base = engine.chat(chats, [{"lora_path": "b"}, {}], logprobs=True, **greedy)
        assert tuned["choices"][0]["logprobs"] != base["choices"][0]["logprobs"]
        assert engine.unload_lora_adapter("b")["loaded_adapters"] == {}


@pytest.mark.full
def test_an_adapter_that_does_not_fit_stops_the_start(tiny_llama, folders):
    with pytest.raises(StartError, match=r"'a' cannot be loaded.*--max-lora-rank 4"):
        Engine(tiny_llama, device="cpu", lora_paths={"a": folders[0]}, max_lora_rank=2)
