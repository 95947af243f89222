"""Rank 0's connections to the other ranks, and a thread that notices when one is lost."""

import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ferrule.distributed.messages import Join
from ferrule.protocol.messages import Failed
from ferrule.utils.channel import Channel, frame
from ferrule.utils.errors import StartError

OnLoss = Callable[[str, bool], None]
"""Called from any thread, with what happened, and whether that may have been a SIGKILL."""

HANG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP


def spawn_rank(join: Join, types: Any) -> tuple[subprocess.Popen[bytes], Channel]:
    """On Linux the rank dies with the calling thread."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ferrule.distributed", str(theirs.fileno())],
            stdin=subprocess.PIPE,  # closes when this process ends; see die_with_parent
            pass_fds=[fd for fd in (theirs.fileno(), join.boxes) if fd >= 0],
        )
    channel = Channel(ours, types)
    channel.send(join)
    return process, channel


def end_rank(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class Followers:
    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}  # by rank
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # of those on this host
        self.have_draft = True  # all that have loaded
        self._loaded = threading.Event()
        self._failure: str | None = None
        self._closing = False
        self._watcher: threading.Thread | None = None

    def send(self, ranks: Iterable[int], message: Struct) -> None:
        data = frame(message)
        try:
            for rank in ranks:
                self.channels[rank].socket.sendall(data)
        except OSError:
            raise self._lost() from None

    def receive(self, rank: int) -> Any:
        try:
            message = self.channels[rank].receive()
        except OSError:
            raise self._lost(rank) from None
        if isinstance(message, Failed):
            raise StartError(f"Rank {rank}: {message.message}")
        return message

    def watch(self, beat: Callable[[], None], on_loss: OnLoss) -> None:
        """From now on, `on_loss` hears of a rank that fails, and `beat` of progress in loading."""
        self._watcher = threading.Thread(target=self._watch, args=[beat, on_loss], daemon=True)
        self._watcher.start()

    def await_loading(self) -> None:
        self._loaded.wait()
        if self._failure:
            raise StartError(self._failure)

    def close(self) -> None:
        self._closing = True
        for channel in self.channels.values():
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        if self._watcher:
            self._watcher.join()
        for channel in self.channels.values():
            channel.socket.close()
        for process in self.processes.values():
            end_rank(process)

    def _lost(self, rank: int | None = None) -> StartError:
        if self._watcher and self._watcher is not threading.current_thread():
            self._watcher.join()
        return StartError(self._failure or self._exit_reason(rank)[0])

    def _exit_reason(self, rank: int | None) -> tuple[str, bool]:
        code = self.processes[rank].wait() if rank in self.processes else None
        if code is None:
            return f"The link to {f'rank {rank}' if rank else 'a rank'} is gone.", True
        how = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
        return f"Rank {rank} {how}.", code == -signal.SIGKILL

    def _watch(self, beat: Callable[[], None], on_loss: OnLoss) -> None:
        ranks = {channel.socket.fileno(): rank for rank, channel in self.channels.items()}
        poll, loading = select.poll(), set(self.channels)
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        while (rank := ranks[descriptor := poll.poll()[0][0]]) in loading:
            try:
                message = self.receive(rank)
            except StartError as error:
                self._failure = str(error)
                break
            beat()
            if message.done:  # What it says from now on is for the thread that makes the steps.
                self.have_draft &= message.has_draft
                poll.modify(descriptor, HANG_UP)
                loading.remove(rank)
            if not loading:
                self._loaded.set()
        if not self._closing:
            killed = False
            if not self._failure:
                self._failure, killed = self._exit_reason(rank)
            on_loss(self._failure, killed)
        self._loaded.set()
