"""One rank's back ends, which are closed and loaded again when the weights change or are released.

Weights are packed, fused, cut and quantized as they load, so loading is the one way to change them.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.controls import Weights
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Resize
from ferrule.runner.model import Model
from ferrule.utils.system import allowed_cpus, run_on, trim_heap

if TYPE_CHECKING:
    from ferrule.backends.collectives import Communicator


class RankModel:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        heartbeat: NDArray[np.uint64],
        communicator: "Communicator | None" = None,
    ) -> None:
        """Loads the weights. Raises StartError."""
        self._model, self._start = model, (plan, heartbeat, communicator)
        self._cpus = allowed_cpus()  # before the thread that makes the steps is pinned
        self.backends = model.start(*self._start)
        """The target's and then any draft's. There are none while the memory is released."""
        self._extents: set[int] = set()  # that the scheduler may use
        self._adapters: Any = None  # while there is no back end to hold them

    def resize(self, change: Resize) -> bool:
        self._extents = self._extents.union(change.commit).difference(change.release)
        return all(backend.resize(change) for backend in self.backends)

    def prepare(self, weights: Weights) -> Callable[[], None]:
        """Raises StartError. If the result fails, the old weights are gone and the rank ends."""
        held = self._model.weights
        if self.backends and (weights == held if held else weights.are_first):
            return lambda: None
        return partial(self._load, self._model.with_weights(weights, self._start[0]))

    def release(self) -> None:
        if not self.backends:
            return
        self._adapters = self.backends[0].adapters and self.backends[0].adapters.saved()
        while self.backends:  # A draft uses its target's memory.
            self.backends.pop().close()
        gc.unfreeze()  # Cycles that were made at the start may hold tensors.
        gc.collect()
        gc.freeze()
        if self._model.device:
            self._model.device.drain()
        trim_heap()

    def _load(self, model: Model) -> None:
        self.release()
        run_on(self._cpus)
        self._model, self.backends = model, model.start(*self._start)
        target = self.backends[0]
        target.enter_thread()
        if target.adapters:
            target.adapters.restore(self._adapters)
        self._adapters = None
        if self._extents and not self.resize(Resize(0, commit=sorted(self._extents))):
            raise MemoryError("The KV pool no longer fits.")
