"""NIXL never cancels a read, so its buffers and its memory must outlast whoever asked for it."""

import asyncio
import gc
import os
import socket
import sys
import threading
import weakref
from contextlib import ExitStack

import pytest

from ferrule.config.settings import Settings
from ferrule.engine.disagg.imports import Import, Importer
from ferrule.engine.disagg.wire import Pages, Wire
from ferrule.engine.staging import Staging
from ferrule.engine.stats import TransferStats
from ferrule.protocol.plan import Transfers
from ferrule.utils.system import anonymous_file
from tests.support.fakes import nixl
from tests.support.service import until

PAGE = 4096


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch, request):
    if not request.node.get_closest_marker("full"):
        monkeypatch.setitem(sys.modules, "nixl", nixl)
    monkeypatch.setattr(nixl, "AGENTS", {})
    monkeypatch.setenv("UCX_NET_DEVICES", "")  # so that what the code sets is undone afterwards
    monkeypatch.delenv("UCX_NET_DEVICES")


def importer(mode="decode", **more):
    flags = {"disaggregation_mode": mode, "disaggregation_transfer_backend": "nixl"}
    return Importer(Settings(model_path="m", **flags | more), TransferStats())


def staging(fill=0):
    with os.fdopen(anonymous_file(2 * PAGE)) as file:
        made = Staging(file.fileno(), Transfers(2, PAGE), lambda events: None)
    made.memory[:] = bytes([fill]) * 2 * PAGE
    return made


@pytest.fixture
def offer():
    """Starts to send one page. Gives that task, its agent, and a call that lands the page."""
    with ExitStack() as stack:

        async def start(receiver, fill):
            ours, theirs = (Wire(stack.enter_context(end)) for end in socket.socketpair())
            sending = asyncio.create_task(importer().backend.send(theirs, staging(fill), [0], 0))
            pages = await ours.receive(Pages)

            def land(into):
                return asyncio.create_task(
                    Import(receiver, None, None)._receive_pages(ours, into, pages)
                )

            return sending, nixl.AGENTS[pages.agent.decode()], land

        yield start


async def abandon(offer, receiver, into):
    """A read whose sender stops, and whose request then ends."""
    sending, agent, land = await offer(receiver, 1)
    agent.stopped, landing = True, land(into)
    await until(lambda: agent.reads)
    landing.cancel()
    await asyncio.wait([landing])
    return sending, agent


async def test_a_late_read_does_not_land_in_another_request_s_page(offer):
    receiver, into = importer(), staging()
    _, late = await abandon(offer, receiver, into)
    *_, land = await offer(receiver, 2)
    (staging_buffer,) = await land(into)

    late.stopped = False
    late.progress()

    assert set(into.buffer(staging_buffer)) == {2}
    assert await into.take(1) == [1 - staging_buffer]


@pytest.mark.full
async def test_the_real_nixl_lands_a_read_that_was_given_up(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    receiver, into, source = importer(), staging(), staging(1)
    sender = await importer().backend._agent(source)
    pages = Pages(0, [0], sender.metadata, sender.addresses([0]))

    with pytest.raises(TimeoutError):  # The sender is not polling, as if it were stopped.
        async with asyncio.timeout(0.3):
            await Import(receiver, None, None)._receive_pages(None, into, pages)
    (other,) = await into.take(1)
    assert set(into.memory) == {0}

    with sender.serving():
        assert await into.take(1) == [1 - other]
    assert (set(into.buffer(1 - other)), set(into.buffer(other))) == ({1}, {0})


async def test_stalled_reads_fail_others_at_once_until_their_senders_wake_or_die(offer):
    receiver, into = importer(), staging()
    (sending, waking), (_, dying) = [await abandon(offer, receiver, into) for _ in range(2)]
    with pytest.raises(ConnectionError, match="stalled prefill server"):
        await into.take(1)

    sending.cancel()  # The sender has given up too, and must still answer the read.
    await asyncio.wait([sending])
    waking.stopped = False
    dying.die()

    await until(lambda: len(into._free) == 2)
    assert sorted(await into.take(2)) == [0, 1]


async def test_a_dead_worker_s_memory_stays_mapped_until_its_read_ends(offer):
    receiver, into = importer(), staging()
    _, late = await abandon(offer, receiver, into)
    memory = weakref.ref(into.memory.obj)

    del into
    gc.collect()
    assert memory()
    late.stopped = False

    await until(lambda: (gc.collect(), not memory())[1])


async def test_agents_are_made_at_start_or_off_the_event_loop_and_rest_when_idle(offer):
    receiver = await asyncio.to_thread(importer)
    assert len(nixl.AGENTS) == 1
    senders = []
    for fill in 1, 2:  # The second memory is a restarted worker's.
        sending, sender, land = await offer(receiver, fill)
        (staging_buffer,) = await land(into := staging())
        await sending
        senders.append(sender)
        assert set(into.buffer(staging_buffer)) == {fill}

    await until(lambda: len(asyncio.all_tasks()) == 1)  # Nothing is left to poll.
    assert not any(agent.config.enable_prog_thread for agent in nixl.AGENTS.values())
    threads = [agent.made_on for agent in nixl.AGENTS.values() if agent not in senders]
    assert len(threads) == 2
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("mode", "flags", "devices"),
    [
        ("prefill", {}, "lo"),
        ("prefill", {"host": "0.0.0.0", "disaggregation_key": "k"}, None),
        ("decode", {"host": "0.0.0.0"}, "lo"),
        ("decode", {"disaggregation_allowed_hosts": ("192.0.2.1",)}, None),
    ],
)
def test_ucx_listens_only_where_a_peer_can_be(mode, flags, devices):
    importer(mode, **flags)

    assert os.environ.get("UCX_NET_DEVICES") == devices
