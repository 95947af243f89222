"""`ferrule chat` against a server that says what the test tells it to."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ferrule.cli.main import main


class Parrot(BaseHTTPRequestHandler):
    """Repeats the last turn a character at a time; after "wait", it waits for a hang-up."""

    def do_GET(self):
        allowed = self.headers["Authorization"] == "Bearer sesame"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "parrot"}]}' if allowed else b'{"error": "No\\u001b"}')

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        text = self.server.bodies[-1]["messages"][-1]["content"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for character in text:
            self.event(delta={"content": character})
        if text == "wait":
            self.rfile.read()
            self.server.hung_up.set()
        elif text != "cut":
            self.event(finish_reason=text if text in ("length", "abort", "cancelled") else "stop")

    def event(self, **choice):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\r\n\r\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def parrot():
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.bodies, server.hung_up = [], threading.Event()
        server.command = ["chat", "--url", f"127.0.0.1:{server.server_port}/v1"]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_it_keeps_history_and_prints_no_control_code(parrot, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("héllo\n\na\x1b[2J\x07\x9b\u202e\tb\n"))

    assert main([*parrot.command, "--api-key", "sesame", "--system", "Repeat."]) == 0

    assert capsys.readouterr().out == "héllo\na[2J\tb\n"
    assert [body["model"] for body in parrot.bodies] == ["parrot"] * 2
    turns = [(turn["role"], turn["content"]) for turn in parrot.bodies[1]["messages"]]
    assert turns[:-1] == [("system", "Repeat."), ("user", "héllo"), ("assistant", "héllo")]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("cut", 1, "cut off"),
        ("abort", 1, "aborted"),
        ("cancelled", 1, "'cancelled'"),
        ("length", 0, "was cut at the server's limit"),
    ],
)
def test_a_cut_answer_does_not_look_whole(parrot, monkeypatch, capsys, line, status, words):
    monkeypatch.setattr(sys, "stdin", io.StringIO(line))

    assert main([*parrot.command, "--model", "parrot"]) == status
    assert words in capsys.readouterr().err


def test_a_missing_key_is_one_sentence_and_no_other_servers_key_is_tried(
    parrot, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    monkeypatch.setenv("FERRULE_API_KEY", "sesame")

    assert main(parrot.command) == 1
    assert capsys.readouterr().err == "ferrule: /v1/models gave HTTP 401 (see --api-key): No.\n"


def test_ctrl_c_stops_an_answer_and_ctrl_d_leaves(parrot):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "ferrule", *parrot.command, "--model", "parrot"]
    # A test run in the background hands down an ignored SIGINT; a handler is not handed down.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    chat = subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    try:
        os.write(keyboard, b"wait\n")
        shown = b""
        while not shown.endswith(b"wait"):
            byte = chat.stdout.read(1)
            assert byte
            shown += byte
        chat.send_signal(signal.SIGINT)
        assert parrot.hung_up.wait(60)
        os.write(keyboard, b"next\n\x04")
        assert b"next" in chat.communicate(timeout=60)[0]
    finally:
        chat.kill()
        os.close(keyboard)
        os.close(terminal)

    assert chat.returncode == 0
    assert [turn["content"] for turn in parrot.bodies[1]["messages"]] == ["wait", "wait", "next"]
