"""A small model hub on loopback, for the real client to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_url


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # each one's files
        self.refs = {}  # by repository, then by branch
        self.downloads = []  # as repository/file
        self.ranges = []  # the size of each part of a file that was asked for
        self.ignores_ranges = False
        self.requests = 0
        self._faults = []

    def push(self, repository, files, branch="main"):
        """`files` is a folder, or contents by name. Gives the commit."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = _digest(str(len(self.commits)).encode())
        self.commits[commit] = {k: v.encode() if type(v) is str else v for k, v in files.items()}
        self.refs.setdefault(repository, {})[branch] = commit
        return commit

    def fail(self, part, status, message="", code="", times=10**6, **headers):
        """Answers so to the next requests whose method and path hold `part`."""
        headers |= {"X-Error-Message": message, "X-Error-Code": code}
        self._faults.append([part, times, status, {k: v for k, v in headers.items() if v}])

    def mend(self):
        self._faults.clear()

    def unplug(self):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, span=None):
        self.requests += 1
        for fault in self._faults:
            if fault[0] in f"{method} {path}" and fault[1]:
                fault[1] -= 1
                return fault[2], b"", fault[3]
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        if not (refs := self.refs.get(repository := f"{owner}/{name}")):
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        kind, revision, *file = rest or ["revision", "main"]
        if (files := self.commits.get(commit := refs.get(revision, revision))) is None:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return 200, json.dumps(tree).encode(), {}
        if kind == "revision":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return 200, json.dumps(info).encode(), {}
        if (data := files.get(file[0])) is None:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if span and not self.ignores_ranges:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.ranges.append(len(part := data[first : last + 1]))
            return 206 if part else 416, part, {}
        if method == "GET":
            self.downloads.append(f"{repository}/{file[0]}")
        return 200, data, {"X-Repo-Commit": commit, "ETag": _digest(data)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        known = path.count("/") > 2
        request = self.command, path, self.headers["Range"]
        status, body, headers = self.server.answer(*request) if known else (404, b"", {})
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client may want only the start.
                self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def running_hub():
    with Hub() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        # The client reads HF_ENDPOINT once, into both of these.
        url = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        # The same for the processes that a test starts.
        patch.setenv("HF_ENDPOINT", url)
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.setenv("HF_HUB_OFFLINE", "0")
        try:
            assert hf_hub_url("us/open", "config.json").startswith(url)
            yield server
        finally:
            server.shutdown()
