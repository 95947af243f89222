"""One worker process, from its spawn to its death: the link to it and the watchdog on it."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ferrule.engine.spawn import SpawnedWorker
from ferrule.protocol.controls import Control
from ferrule.protocol.messages import ControlDone, Event, Failed, Ready, Report, RunControl, Start
from ferrule.utils.channel import frame
from ferrule.utils.errors import StartError
from ferrule.utils.system import cpu_time_s
from ferrule.worker.link import FrameReader, frame_events

START_STALL_S = 120.0  # imports on a cold disk give no heartbeat
CHECK_EVERY_S = 1.0
LEAST_CPU_SHARE = 0.02  # of one core; a process that only polls for another uses less


class WorkerProcess(asyncio.Protocol):
    def __init__(self, spawned: SpawnedWorker | None = None) -> None:
        """Spawn the process, unless that is done. It waits for `configure`."""
        self.stalled_s = 0.0  # how long it has had work and done none
        self.frozen_s = 0.0  # and has used no CPU either, as it would in one long op
        self.timed_out = False
        self._parent_pid, self._cpu_at_check_s = os.getpid(), 0.0
        self._spawned = spawned = spawned or SpawnedWorker()
        self._process, self._socket, self.staging = spawned.process, spawned.socket, spawned.staging
        self.pid = self._process.pid
        self._frames = FrameReader(Report | ControlDone | Ready | Failed)
        self._controls: deque[asyncio.Future[str | None]] = deque()  # that await an answer
        self._transport: asyncio.Transport | None = None
        self._answer: Ready | Failed | None = None
        self._answered = asyncio.Event()
        self._gone = asyncio.Event()
        self._watchdog: asyncio.TimerHandle | None = None
        self._beats_at_check = self._beats_at_send = 0

    def configure(self, start: Start) -> None:
        self._timeout_s = start.settings.watchdog_timeout
        self._check_every_s = min(CHECK_EVERY_S, self._timeout_s / 4)
        with suppress(ConnectionError):  # `ready` says how it died.
            self._socket.sendall(frame(start))

    async def ready(self, on_report: Callable[[Report], None], busy: Callable[[], bool]) -> Ready:
        """Wait for the weights to load. `busy` tells the watchdog whether work is pending."""
        self._on_report, self._busy = on_report, busy
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        self._watch()
        await self._answered.wait()
        if isinstance(self._answer, Ready):
            return self._answer
        fate = await self.death()
        message = self._answer.message if self._answer else f"The worker {fate} while it started."
        raise StartError(message)

    @property
    def alive(self) -> bool:
        return isinstance(self._answer, Ready) and not self._gone.is_set() and not self.timed_out

    @property
    def killed_from_outside(self) -> bool:
        return self._process.returncode == -signal.SIGKILL and not self.timed_out

    @property
    def _is_inherited(self) -> bool:
        """In a forked child, whose clean-up must not reach its parent's worker."""
        return os.getpid() != self._parent_pid

    def send(self, events: list[Event]) -> None:
        if self._is_inherited:
            return
        if events and self.alive and self._transport and not self._transport.is_closing():
            self._beats_at_send = self._spawned.heartbeat[0]
            self._transport.write(frame_events(events))
            self._watch()

    def control(self, control: Control) -> asyncio.Future[str | None]:
        """Sends it now. The future gives a rank's refusal, or None. If the worker dies first, it
        gives None too, so look at `alive`.
        """
        self._controls.append(answer := asyncio.get_running_loop().create_future())
        if self._gone.is_set():
            self._answer_control(None)
        self.send([RunControl(control)])
        return answer

    async def death(self) -> str:
        """Wait until the process is gone and its memory is free, and say how it went."""
        await self._gone.wait()
        self.close()  # quick: a dying process gives up its memory before its descriptors
        code = self._process.returncode
        if self.timed_out:
            return f"made no progress within --watchdog-timeout ({self._timeout_s:g} s)"
        if code == -signal.SIGKILL:
            return "was killed (by a person, or for want of memory)"
        if code < 0:
            return f"died of signal {-code} ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    def close(self) -> None:
        """End the process now. It holds nothing that needs saving."""
        if self._is_inherited:
            return
        self._spawned.close()
        if self._watchdog:
            self._watchdog.cancel()
        if not self._transport:
            self._socket.close()
        elif not self._transport.is_closing():
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        # A slow start or a past stall must not count until the next check.
        self.stalled_s = self.frozen_s = 0
        for message in self._frames.feed(data):
            if isinstance(message, Report):
                self._on_report(message)
            elif isinstance(message, ControlDone):
                self._answer_control(message.error)
            else:
                self._answer = message
                self._answered.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._answered.set()
        self._gone.set()
        while self._controls:
            self._answer_control(None)

    def _answer_control(self, refusal: str | None) -> None:
        if not (answer := self._controls.popleft()).cancelled():
            answer.set_result(refusal)

    def _watch(self) -> None:
        if not self._watchdog:
            self._beats_at_check, self._cpu_at_check_s = (
                self._spawned.heartbeat[0],
                cpu_time_s(self.pid),
            )
            self._watchdog = asyncio.get_running_loop().call_later(self._check_every_s, self._check)

    def _check(self) -> None:
        # Counting checks, not reading a clock, leaves out time in which we were suspended too.
        beats = self._spawned.heartbeat[0]
        self._watchdog = None
        stalled = beats == self._beats_at_check
        self.stalled_s = self.stalled_s + self._check_every_s if stalled else 0
        cpu_share = (cpu_time_s(self.pid) - self._cpu_at_check_s) / self._check_every_s
        frozen = stalled and cpu_share < LEAST_CPU_SHARE
        self.frozen_s = self.frozen_s + self._check_every_s if frozen else 0
        if self.stalled_s >= (self._timeout_s if self._answer else self._timeout_s + START_STALL_S):
            self.timed_out = True
            self._process.kill()
        # A worker that has not stirred since our last message owes us work, even if that was the
        # Abort of a client who gave up waiting.
        elif not self._answer or self._busy() or self._controls or beats == self._beats_at_send:
            self._watch()
        else:
            self.stalled_s = self.frozen_s = 0
