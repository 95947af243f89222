"""Idle connections take neither the descriptors that the server needs nor a real client's place."""

import asyncio
import resource
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest
from starlette.responses import Response

from ferrule.api.http import HttpServer
from ferrule.utils import connections
from tests.support.fleet import prefill_server
from tests.support.service import until

GET = b"GET %s HTTP/1.1\r\n\r\n"


@asynccontextmanager
async def port_for_four(monkeypatch, tls=None):
    """Gives a call that connects, and an event for which a request for /slow waits."""
    accepted, writers, go_on = [], [], asyncio.Event()

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/slow":
            await go_on.wait()
        await Response()(scope, receive, send)

    async def connect(data=b"", **options):
        reader, writer = await asyncio.open_connection(*listener.getsockname(), **options)
        writer.write(data)
        writers.append(writer)
        return reader

    server, listener = HttpServer(app, tls, 1), socket.create_server(("127.0.0.1", 0))
    set_up = server._set_up
    monkeypatch.setattr(server, "_set_up", lambda new: accepted.append(new) or set_up(new))
    monkeypatch.setattr(connections, "_has_room", lambda: sum(s.fileno() > 0 for s in accepted) < 4)
    monkeypatch.setattr(connections, "LEAST_IDLE_S", 0.1)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        async with asyncio.timeout(60):
            yield connect, go_on
    finally:
        go_on.set()
        for writer in writers:
            writer.transport.abort()
        server.closing.set()
        await serving
    assert not set(accepted) & set(connections._idle_since_s)


async def answered(reader):
    return (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


async def test_idle_connections_go_oldest_first_and_a_busy_one_stays(monkeypatch):
    async with port_for_four(monkeypatch) as (connect, go_on):
        busy, kept_alive = await connect(GET % b"/slow"), await connect(GET % b"/")
        assert await answered(kept_alive)
        idle = [kept_alive, await connect()]
        idle.append(await connect(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"))

        while idle:
            assert await answered(await connect(GET % b"/"))
            assert await idle.pop(0).read() == b""
            assert not any(reader.at_eof() for reader in idle)
        go_on.set()
        assert await answered(busy)


async def test_more_real_clients_than_fit_wait_and_are_all_answered(monkeypatch):
    async with port_for_four(monkeypatch) as (connect, go_on):
        readers = [await connect(GET % b"/slow") for _ in range(12)]
        go_on.set()
        assert all(await asyncio.gather(*map(answered, readers)))


async def test_a_connection_that_never_begins_tls_is_idle_too(monkeypatch, tmp_path):
    pem = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command = [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem[0]]
    await asyncio.to_thread(subprocess.run, [*command, "-out", pem[1]], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*pem[::-1])
    async with port_for_four(monkeypatch, tls) as (connect, _):
        oldest, *_ = [await connect() for _ in range(4)]
        trust = ssl.create_default_context(cafile=pem[1])
        assert await answered(await connect(GET % b"/", ssl=trust))
        await until(oldest.at_eof)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets another process's limits")
def test_idle_connections_on_both_ports_leave_room_for_a_grammar_and_a_restart(tiny_llama):
    body = {"text": "Hi", "sampling_params": {"regex": "[a-z]{5}", "temperature": 0}}
    with prefill_server(tiny_llama, "--cpu-threads", 1) as server, ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for port in [server.port] * 150 + [server.bootstrap_port] * 50
        ]
        expected = server.post("/generate", **body)["text"]
        server.worker.kill()

        assert server.post("/generate", **body)["text"] == expected
        assert server.metric("num_worker_restarts_total") == 1
        with suppress(ConnectionResetError):
            assert idle[0].recv(1, socket.MSG_DONTWAIT) == b""
        assert "cannot be started" not in server.log
