"""A NIXL agent for one worker's staging memory, driven from the event loop.

NIXL's own progress thread polls with no delay, and so takes a core at rest. An agent here has
none: it is polled only while a read is under way.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError
from ferrule.utils.listening import is_loopback
from ferrule.utils.system import interface_of

POLL_S = 0.001
SLOW_POLL_S = 0.05  # for a read that has stalled
STALLED_AFTER_S = 2.0
LINGER_S = 60.0  # for which a sender still answers a read that it has stopped waiting for

T = TypeVar("T")
_tasks: set["asyncio.Task[Any]"] = set()  # The event loop holds its tasks only weakly.


def limit_devices(settings: Settings) -> None:
    """UCX listens on every network interface, with no key, unless it is told which to use."""
    if settings.disaggregation_mode == "decode":
        devices = [] if settings.disaggregation_allowed_hosts else ["lo"]
    elif is_loopback(settings.host):
        devices = ["lo"]
    else:
        devices = _devices_of(settings.host.strip("[]"))
    if devices:
        os.environ.setdefault("UCX_NET_DEVICES", ",".join(devices))


def _devices_of(host: str) -> list[str]:
    """Its interface, and the RDMA ports. Empty for an address that stands for all interfaces."""
    with suppress(OSError, UnicodeError):
        if interface := interface_of(str(socket.getaddrinfo(host, 0)[0][4][0])):
            ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
            return [interface, *(f"{port.parents[1].name}:{port.name}" for port in ports)]
    return []


class Agent:
    """It is attached to one memory for life, so that what a peer knows of it stays true."""

    metadata: bytes  # tells a peer how to reach it

    def __init__(self) -> None:
        """Blocks for up to a second. Raises StartError."""
        try:
            from nixl import nixl_agent, nixl_agent_config

            config = nixl_agent_config(
                enable_prog_thread=False, enable_listen_thread=False, backends=["UCX"]
            )
            # Set before the memory and so dropped before it: UCX may answer reads as it closes.
            self._nixl = nixl_agent(secrets.token_hex(8), config)
        except Exception as error:  # Each of NIXL's statuses has a class of its own.
            raise StartError(
                f"NIXL cannot start ({error!r:.200}); check UCX_NET_DEVICES and UCX_TLS, "
                "or use --disaggregation-transfer-backend tcp."
            ) from None
        self._peers: dict[bytes, Any] = {}
        self._readers = 0  # peers that have been told to read, and have not answered
        self._linger_until_s = 0.0
        self._polling = False

    def attach(self, memory: memoryview, page_bytes: int) -> None:
        """Blocks while any RDMA device pins the memory."""
        import numpy as np

        self._memory, self._page_bytes = np.frombuffer(memory, np.uint8), page_bytes
        self._nixl.register_memory([(self._memory.ctypes.data, len(memory), 0, "")], "DRAM")
        self.metadata = self._nixl.get_agent_metadata()

    def addresses(self, buffers: list[int]) -> list[int]:
        return [self._memory.ctypes.data + number * self._page_bytes for number in buffers]

    def read(
        self, metadata: bytes, addresses: list[int], buffers: list[int]
    ) -> "asyncio.Task[str]":
        """The task gives "DONE", or the failure. Never cancel it: NIXL cannot cancel a read.

        Releasing a handle that is under way succeeds, and the bytes still land when they come.
        """
        return _spawn(self._read(metadata, addresses, buffers))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A peer reads during this block. Without RDMA, it gets bytes only while we poll."""
        self._readers += 1
        if not self._polling:
            self._polling = True
            _spawn(self._poll())
        try:
            yield
        except BaseException:  # The peer holds its buffers until its read ends, so let it end.
            self._linger_until_s = monotonic() + LINGER_S
            raise
        finally:
            self._readers -= 1

    async def _poll(self) -> None:
        try:
            while self._readers or monotonic() < self._linger_until_s:
                self._nixl.get_new_notifs()  # which is NIXL's only call that makes progress
                await asyncio.sleep(POLL_S if self._readers else SLOW_POLL_S)
        finally:
            self._polling = False

    async def _read(self, metadata: bytes, addresses: list[int], buffers: list[int]) -> str:
        nixl, handle, began_s = self._nixl, None, monotonic()
        try:
            if metadata not in self._peers:
                self._peers[metadata] = nixl.add_remote_agent(metadata)
            local, remote = (
                nixl.get_xfer_descs([(place, self._page_bytes, 0) for place in places], "DRAM")
                for places in (self.addresses(buffers), addresses)
            )
            handle = nixl.initialize_xfer("READ", local, remote, self._peers[metadata])
            state: str = nixl.transfer(handle)
            while state == "PROC":
                stalled = monotonic() - began_s > STALLED_AFTER_S
                await asyncio.sleep(SLOW_POLL_S if stalled else POLL_S)
                state = nixl.check_xfer_state(handle)
        except Exception as error:
            state = repr(error)
        if handle:
            nixl.release_xfer_handle(handle)
        if state != "DONE":
            self._peers.pop(metadata, None)
        return state


def _spawn(work: Coroutine[None, None, T]) -> "asyncio.Task[T]":
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task
