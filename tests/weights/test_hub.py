"""Finding a model, with the real client against a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_url

from ferrule.core.errors import StartError
from ferrule.weights.hub import find_model, needed_files

COMMIT = "1" * 40
SMALL = ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
WEIGHTS = [*SHARDS, "model.safetensors.index.json"]
BINS = ["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"]
CLUTTER = ["README.md", "training_args.bin", "onnx/config.json", "original/model.safetensors"]
FILES = [*SMALL, *WEIGHTS, *BINS, *CLUTTER, "consolidated.safetensors"]


class Hub(BaseHTTPRequestHandler):
    """Holds us/open and us/gated. Each file's content is its name."""

    def do_GET(self):
        path = urlsplit(self.path).path
        if "/us/open" not in path and "/us/gated" not in path:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/nope"):
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": f, "size": len(f), "oid": digest(f)} for f in FILES]
            self.answer(200, json.dumps(tree))
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in FILES]
            self.answer(200, json.dumps({"id": "us/open", "sha": COMMIT, "siblings": siblings}))
        elif "/us/gated" in path:
            self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            file = path.split("/", 5)[5]
            self.answer(200, file, {"X-Repo-Commit": COMMIT, "ETag": digest(file)})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body="", headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        # The client reads HF_ENDPOINT once, into both of these.
        url = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        assert hf_hub_url("us/open", "config.json").startswith(url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def unplug(hub):
    hub.shutdown()
    hub.server_close()


def contents(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_what_serving_reads_is_downloaded(hub, tmp_path):
    assert contents(find_model("us/open", None, str(tmp_path), weights=False)) == {*SMALL}
    folder = find_model("us/open", None, str(tmp_path))
    assert contents(folder) == {*SMALL, *WEIGHTS}
    assert folder.is_relative_to(tmp_path)
    assert (folder / SHARDS[1]).read_text() == SHARDS[1]


@pytest.mark.parametrize(
    ("held", "wanted"),
    [(BINS, BINS), (["weights.safetensors", *BINS], ["weights.safetensors"]), ([], [])],
)
def test_other_layouts_of_weights_are_the_fallback(held, wanted):
    assert needed_files([*SMALL, *held, *CLUTTER], weights=True) == [*SMALL, *wanted]


def test_the_cache_serves_when_the_hub_is_away(hub, tmp_path):
    folder = find_model("us/open", None, str(tmp_path))
    unplug(hub)
    assert find_model("us/open", None, str(tmp_path)) == folder


def test_a_cache_without_weights_does_not_pass_for_the_model(hub, tmp_path):
    find_model("us/open", None, str(tmp_path), weights=False)
    unplug(hub)
    with pytest.raises(StartError, match=r"us/open .* cannot be downloaded"):
        find_model("us/open", None, str(tmp_path))


@pytest.mark.parametrize(
    ("name", "revision", "sentence"),
    [
        ("us/typo", None, "us/typo is neither a folder nor a model"),
        ("us/gated", None, "us/gated is gated"),
        ("us/open", "nope", "--revision: us/open has no branch, tag or commit 'nope'"),
        ("us/a--b", None, "neither a folder nor a model"),
        ("./models/llama", None, "There is no folder './models/llama'"),
        ("/no/such/place", None, "There is no folder"),
        ("", None, "There is no folder ''"),
        ("x" * 5000, None, "neither a folder nor a model"),
        (__file__, None, "is a file; give the folder"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_model_that_cannot_be_had_is_one_line(hub, tmp_path, name, revision, sentence):
    with pytest.raises(StartError, match=sentence) as caught:
        find_model(name, revision, str(tmp_path))
    assert "\n" not in str(caught.value)


def test_a_download_folder_that_cannot_be_made_names_its_flag(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartError, match="--download-dir"):
        find_model("us/open", None, str(tmp_path / "file"))


def test_a_folder_wins_over_a_hub_name(hub, tmp_path, monkeypatch):
    (tmp_path / "us/open").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find_model("us/open") == tmp_path / "us/open"
