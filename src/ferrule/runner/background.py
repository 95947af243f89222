"""Runs an executor that waits on a thread of its own, so that the worker never does."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from ferrule.protocol.executor import UNCONSTRAINED, Executor, GrammarStates, Masks
from ferrule.protocol.step import Resize, Step, StepOutput


class Background:
    def __init__(self, inner: Executor, enter_thread: Callable[[], None]) -> None:
        self.inner = inner
        self.plan, self.description = inner.plan, inner.description
        self._steps: SimpleQueue[Step | Resize | None] = SimpleQueue()
        self._masks: SimpleQueue[tuple[Masks, GrammarStates]] = SimpleQueue()
        self._step_outputs: SimpleQueue[StepOutput | Exception] = SimpleQueue()
        self._resized: SimpleQueue[bool | Exception] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=[enter_thread], name="executor", daemon=True)
        self._thread.start()

    def forward(self, step: Step) -> None:
        self._steps.put(step)

    def sample(
        self, masks: Masks, constraints: GrammarStates = UNCONSTRAINED
    ) -> Callable[[], StepOutput]:
        self._masks.put((masks, constraints))
        return self._step_output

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

    def _step_output(self) -> StepOutput:
        step_output = self._step_outputs.get()
        if isinstance(step_output, Exception):
            raise step_output
        return step_output

    def _serve(self, enter_thread: Callable[[], None]) -> None:
        try:
            enter_thread()
            while step := self._steps.get():
                if isinstance(step, Resize):
                    self._resized.put(self.inner.resize(step))
                else:
                    self.inner.forward(step)
                    self._step_outputs.put(self.inner.sample(*self._masks.get())())
        except Exception as error:
            self._step_outputs.put(error)
            self._resized.put(error)
