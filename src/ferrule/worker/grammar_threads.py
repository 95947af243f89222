"""The threads that do grammar work beside the steps, and one that stops overdue work."""

import threading
from collections.abc import Callable
from itertools import count
from queue import PriorityQueue
from time import monotonic, sleep, thread_time
from typing import Protocol

TICK_S = 0.01
_YIELD_RATIO = 1000  # a job lets later ones go first for this many times its expected cost
_REST_RATIO = 4


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Deadlines:
    """Cancels work that is overdue, or that nobody wants. Its thread sleeps while there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Cancellable, tuple[float, Callable[[], bool]]] = {}
        self._in_use = threading.Event()
        self._used = False  # since the last tick
        threading.Thread(target=self._serve, name="grammar-deadlines", daemon=True).start()

    def watch(self, work: Cancellable, limit_s: float, dropped: Callable[[], bool]) -> None:
        with self._lock:
            self._watched[work], self._used = (monotonic() + limit_s, dropped), True
            if not self._in_use.is_set():
                self._in_use.set()

    def forget(self, work: Cancellable) -> None:
        """It is not cancelled after this."""
        with self._lock:
            del self._watched[work]

    def _serve(self) -> None:
        while self._in_use.wait():
            sleep(TICK_S)
            self._tick()

    def _tick(self) -> None:
        with self._lock:
            for work, (deadline_s, dropped) in self._watched.items():
                if monotonic() > deadline_s or dropped():
                    work.cancel()
            if not (self._watched or self._used):
                self._in_use.clear()
            self._used = False


Jobs = PriorityQueue[tuple[float, int, Callable[[], None]]]


class GrammarThreads:
    """One thread for quick jobs and one for slow ones. Each takes its cheapest job first.

    The slow one rests while the other is busy, so that together they take about one core.
    """

    def __init__(self) -> None:
        self._quick: Jobs = PriorityQueue()
        self._slow: Jobs = PriorityQueue()
        self._numbers = count()
        self._quick_s = 0.0  # the quick thread's CPU time
        threading.Thread(target=self._serve_quick, name="grammar-quick", daemon=True).start()
        threading.Thread(target=self._serve_slow, name="grammar-slow", daemon=True).start()

    def submit(self, job: Callable[[], None], slow: bool, expected_s: float) -> None:
        """The job must not raise."""
        due_s = monotonic() + _YIELD_RATIO * expected_s
        (self._slow if slow else self._quick).put((due_s, next(self._numbers), job))

    def _serve_quick(self) -> None:
        while True:
            self._quick.get()[2]()
            self._quick_s = thread_time()

    def _serve_slow(self) -> None:
        while True:
            job = self._slow.get()[2]
            began_s, quick_s = thread_time(), self._quick_s
            job()
            del job  # It holds a matcher.
            sleep(_REST_RATIO * min(thread_time() - began_s, self._quick_s - quick_s))
