"""The native executor's pool of recurrent state, and the inputs that it keeps for a replay."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.memory.pool_memory import HostSpace
from ferrule.program.ops import Recurrence
from ferrule.protocol.executor import StateBytes
from ferrule.protocol.plan import Plan
from ferrule.utils.system import discard_memory


class HostStates:
    """Memory is committed as it is first written, and checkpoints are used lowest first."""

    def __init__(self, plan: Plan) -> None:
        assert plan.states
        self._pool, self._live = plan.states, plan.max_running_requests
        entries = self._live + self._pool.checkpoints
        self.space = HostSpace.reserve(entries * self._pool.entry_bytes)
        self._entries = self.space.memory.reshape(entries, -1)
        self._kept: list[NDArray[np.float32]] = []

    def layer(self, op: Recurrence) -> NDArray[np.float32]:
        """Its part of each entry."""
        return self._entries.view(np.float32)[:, self._pool.elements_of(op.state.layer)]

    def kept_inputs(self, op: Recurrence) -> list[NDArray[np.float32]]:
        rows = max(1, self._pool.kept_rows)  # An empty array has no strides to check.
        kept = [np.zeros((rows, value.width), np.float32) for value in op.inputs]
        self._kept += kept
        return kept

    def view(self, piece: StateBytes) -> NDArray[np.uint8]:
        self._pool.check(piece.checkpoint, piece.offset, len(piece.data))
        return self._entries[self._live + piece.checkpoint, piece.offset :][: len(piece.data)]

    def rest(self, free_checkpoints: list[int]) -> None:
        """No sequence runs, so only the cached checkpoints need their memory."""
        is_unused = np.zeros(len(self._entries) + 2, np.int8)
        is_unused[1 : 1 + self._live] = 1
        is_unused[1 + self._live :][free_checkpoints] = 1
        stretches = np.flatnonzero(np.diff(is_unused)).reshape(-1, 2)
        unused: list[NDArray[Any]] = [self._entries[start:stop] for start, stop in stretches]
        for array in unused + self._kept:
            discard_memory(array.ctypes.data, array.nbytes)
