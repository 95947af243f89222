"""An executor that also copies pages between the pool and the staging buffers."""

import mmap
import os
from collections.abc import Callable

import numpy as np

from ferrule.protocol.executor import (
    UNCONSTRAINED,
    Executor,
    GrammarStates,
    Masks,
    PageBytes,
    Runner,
)
from ferrule.protocol.step import PageCopy, Resize, Step, StepOutput


class PageCopier:
    """It waits for its copies, so the worker keeps it in the Background."""

    def __init__(
        self, inner: Executor, target: Runner, staging: int, on_import: Callable[[list[int]], None]
    ) -> None:
        """`staging` is a descriptor of the shared memory."""
        self.plan, self.description = inner.plan, inner.description
        self._inner, self._target, self._on_import = inner, target, on_import
        self._step = Step([], [])
        transfers = self.plan.transfers
        assert transfers
        os.ftruncate(staging, transfers.staging_buffers * transfers.page_bytes)
        staging_buffers = np.frombuffer(mmap.mmap(staging, 0), np.uint8).reshape(
            transfers.staging_buffers, -1
        )
        kv_bytes = transfers.page_bytes - self.plan.page_hidden_bytes
        shape = self.plan.kv.layers, transfers.heads, -1
        self._staging = [
            PageBytes(staging_buffer[:kv_bytes].reshape(shape), staging_buffer[kv_bytes:])
            for staging_buffer in staging_buffers
        ]

    def forward(self, step: Step) -> None:
        self._step = step
        if step.imports:
            self._target.write_pages(self._by_page(step.imports))
            self._on_import([page for page, _ in step.imports])
        if step.scheduled:
            self._inner.forward(Step(step.new_sequences, step.scheduled))

    def sample(
        self, masks: Masks, constraints: GrammarStates = UNCONSTRAINED
    ) -> Callable[[], StepOutput]:
        step_output = (
            self._inner.sample(masks, constraints)() if self._step.scheduled else StepOutput([], 0)
        )
        if self._step.exports:
            self._target.read_pages(self._by_page(self._step.exports))
        return lambda: step_output

    def resize(self, change: Resize) -> bool:
        return self._inner.resize(change)

    def close(self) -> None:
        self._inner.close()

    def _by_page(self, copies: list[PageCopy]) -> list[tuple[int, PageBytes]]:
        return [(page, self._staging[staging_buffer]) for page, staging_buffer in copies]
