"""Runs a Service on a thread of its own, so that any thread and any event loop may use it."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ferrule.config.settings import Settings
from ferrule.dialects.feeder import Feeder
from ferrule.engine.service import Service
from ferrule.utils.errors import Unavailable

Value = TypeVar("Value")

_SHUT_DOWN = "The engine has been shut down."


class ServiceThread:
    """It holds no reference to its Engine, which can therefore be collected."""

    def __init__(self, settings: Settings) -> None:
        self._pid = os.getpid()
        self.service = Service(settings)
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()  # no work is handed to the loop once `_open` is false
        self._open = True
        self._feeders: set[Feeder] = set()
        self._thread = threading.Thread(target=self._run, name="ferrule", daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = self._schedule(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this ends the work

    async def wait_async(self, work: Coroutine[Any, Any, Value]) -> Value:
        return await asyncio.wrap_future(self._schedule(work))

    @contextmanager
    def feeder(self) -> Iterator[Feeder]:
        """Leaving the block aborts the rows that still run."""
        self._feeders.add(feeder := Feeder(self.service))
        try:
            yield feeder
        finally:
            # No lock: the garbage collector can run this on any thread, at any time.
            with suppress(RuntimeError):  # the loop is closed, so nothing runs
                self._loop.call_soon_threadsafe(self._close, feeder)

    def stop(self, timeout_s: float | None = None) -> None:
        """End the worker, and wait for that. Safe to repeat."""
        if os.getpid() != self._pid:  # The worker is the parent's.
            return
        with self._lock:
            if self._open:
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._open = False
        if threading.current_thread() is not self._thread:  # The collector may run there too.
            self._thread.join(timeout_s)

    def refuse_if_forked(self) -> None:
        """Call before taking any lock: a thread that held it at the fork is gone."""
        if os.getpid() != self._pid:
            raise Unavailable(
                f"This Engine belongs to process {self._pid}, and cannot be used after a fork. "
                "Make an Engine in this process, or call a server."
            )

    def _schedule(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        try:
            self.refuse_if_forked()
            with self._lock:
                if self._open:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
            raise Unavailable(_SHUT_DOWN)
        except Unavailable:
            work.close()
            raise

    def _close(self, feeder: Feeder) -> None:
        feeder.close(_SHUT_DOWN)
        self._feeders.discard(feeder)

    def _run(self) -> None:
        self._loop.run_forever()
        self.service.shutdown()
        for feeder in self._feeders.copy():
            self._close(feeder)
        # That ended every sequence and every job, so each call that still waits can finish.
        if waiting := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(waiting))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()
