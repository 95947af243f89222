"""A prefill worker or server that is stopped costs one short wait, and is used again later."""

import asyncio
import os
import signal
import sys

import pytest
from msgspec.structs import replace

from ferrule.engine import process, spawn
from ferrule.engine import service as service_module
from ferrule.engine.disagg import exports, peers, wire
from ferrule.engine.sequence import Bootstrap
from ferrule.protocol.request import CacheKey
from tests.support import faulty_worker
from tests.support.server import free_port
from tests.support.service import generate, output_of, running, seq_input, until


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch, tmp_path):
    monkeypatch.setenv("FAULTS", str(tmp_path / "none"))
    monkeypatch.setattr(spawn, "COMMAND", [sys.executable, "-P", faulty_worker.__file__])
    monkeypatch.setattr(process, "CHECK_EVERY_S", 0.1)
    monkeypatch.setattr(service_module, "FROZEN_S", 0.5)
    monkeypatch.setattr(exports, "KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(wire, "SILENCE_S", 1.0)
    monkeypatch.setattr(peers, "PROBE_PAUSE_S", 0.01)


async def test_only_a_peer_that_does_nothing_is_given_up_and_only_while_it_does(
    tiny_llama, monkeypatch
):
    port, listening, calls = free_port(), asyncio.Event(), []
    serve = exports.Exporter._serve

    async def serve_unless_stopped(exporter, connection):
        calls.append(connection)
        await listening.wait()
        await serve(exporter, connection)

    async def falls_back(seed, **fields):
        one, before = seq_input(seed, 4, 40, **fields), decode.stats.transfers.fallbacks
        routed = replace(one, bootstrap=Bootstrap("127.0.0.1", port, seed))
        (answer,) = await generate(decode, routed)
        assert output_of(answer) == output_of(*await generate(decode, seq_input(seed, 4, 40)))
        return decode.stats.transfers.fallbacks > before

    monkeypatch.setattr(exports.Exporter, "_serve", serve_unless_stopped)
    listening.set()
    side = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port}
    async with running(tiny_llama, **side) as prefill:
        monkeypatch.setattr(spawn, "COMMAND", [sys.executable, "-P", "-m", "ferrule.worker"])
        async with running(tiny_llama, disaggregation_mode="decode") as decode:
            # One op that outlasts both limits, on a system that tells a process's CPU time.
            assert sys.platform != "linux" or not await falls_back(0, cache_key=CacheKey("spin"))

            os.kill(prefill.worker_pid, signal.SIGSTOP)
            assert await falls_back(1)
            with monkeypatch.context() as patch:
                patch.setattr(prefill.exporter, "_submit", lambda *_: pytest.fail("it waits again"))
                assert await falls_back(2)
            assert not decode._importer.peers._probes  # It was told, and met no silence.
            os.kill(prefill.worker_pid, signal.SIGCONT)
            await until(lambda: not prefill._supervisors[0].worker.frozen_s)
            assert not await falls_back(3)

            listening.clear()
            assert await falls_back(4)
            monkeypatch.setattr(wire, "SILENCE_S", 3600)
            calls.clear()
            await until(lambda: calls)  # A probe now waits, as any further call would.
            async with asyncio.timeout(60):
                assert await falls_back(5)
            listening.set()
            await until(lambda: not decode._importer.peers._probes)
            assert not await falls_back(6)
            assert prefill.stats.restarts == 0


def test_the_default_waits_are_under_ten_seconds(monkeypatch):
    monkeypatch.undo()
    noticed_s = service_module.FROZEN_S + 2 * process.CHECK_EVERY_S + exports.KEEP_ALIVE_S
    assert max(noticed_s, wire.SILENCE_S) < 10
