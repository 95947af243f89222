"""An executor that also copies pages between the pool and the berths that the front end reads."""

import mmap
import os
from collections.abc import Callable

import numpy as np

from ferrule.protocol.executor import UNCONSTRAINED, Constraints, Executor, Image, Masks, Runner
from ferrule.protocol.step import Berthing, Outcome, Resize, Step


class Shipper:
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
        os.ftruncate(staging, transfers.berths * transfers.page_bytes)
        berths = np.frombuffer(mmap.mmap(staging, 0), np.uint8).reshape(transfers.berths, -1)
        kv_bytes = transfers.page_bytes - self.plan.page_state_bytes
        shape = self.plan.kv.layers, transfers.heads, -1
        self._images = [
            Image(berth[:kv_bytes].reshape(shape), berth[kv_bytes:]) for berth in berths
        ]

    def forward(self, step: Step) -> None:
        self._step = step
        if step.imports:
            self._target.write_pages(self._by_page(step.imports))
            self._on_import([page for page, _ in step.imports])
        if step.runs:
            self._inner.forward(Step(step.admits, step.runs))

    def sample(
        self, masks: Masks, constraints: Constraints = UNCONSTRAINED
    ) -> Callable[[], Outcome]:
        outcome = self._inner.sample(masks, constraints)() if self._step.runs else Outcome([], 0)
        if self._step.exports:
            self._target.read_pages(self._by_page(self._step.exports))
        return lambda: outcome

    def resize(self, change: Resize) -> bool:
        return self._inner.resize(change)

    def close(self) -> None:
        self._inner.close()

    def _by_page(self, berthings: list[Berthing]) -> list[tuple[int, Image]]:
        return [(page, self._images[berth]) for page, berth in berthings]
