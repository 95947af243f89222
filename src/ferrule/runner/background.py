"""Runs an executor that waits on a thread of its own, so that the worker never does."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from ferrule.protocol.executor import UNCONSTRAINED, Constraints, Executor, Masks
from ferrule.protocol.step import Outcome, Resize, Step


class Background:
    def __init__(self, inner: Executor, enter_thread: Callable[[], None]) -> None:
        self.inner = inner
        self.plan, self.description = inner.plan, inner.description
        self._steps: SimpleQueue[Step | Resize | None] = SimpleQueue()
        self._masks: SimpleQueue[tuple[Masks, Constraints]] = SimpleQueue()
        self._outcomes: SimpleQueue[Outcome | Exception] = SimpleQueue()
        self._resized: SimpleQueue[bool | Exception] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=[enter_thread], name="executor", daemon=True)
        self._thread.start()

    def forward(self, step: Step) -> None:
        self._steps.put(step)

    def sample(
        self, masks: Masks, constraints: Constraints = UNCONSTRAINED
    ) -> Callable[[], Outcome]:
        self._masks.put((masks, constraints))
        return self._outcome

    def resize(self, change: Resize) -> bool:
        self._steps.put(change)
        if isinstance(resized := self._resized.get(), Exception):
            raise resized
        return resized

    def close(self) -> None:
        self._steps.put(None)
        self._masks.put(({}, {}))
        self._thread.join()
        self.inner.close()

    def _outcome(self) -> Outcome:
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _serve(self, enter_thread: Callable[[], None]) -> None:
        try:
            enter_thread()
            while step := self._steps.get():
                if isinstance(step, Resize):
                    self._resized.put(self.inner.resize(step))
                else:
                    self.inner.forward(step)
                    self._outcomes.put(self.inner.sample(*self._masks.get())())
        except Exception as error:
            self._outcomes.put(error)
            self._resized.put(error)
