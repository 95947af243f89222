"""Packs LoRA adapters for the native kernels. A slot points to one, and holds no copy."""

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.adapters import AdapterPool
from ferrule.backends.collectives import Communicator
from ferrule.backends.cpu import _native
from ferrule.program.ops import Linear
from ferrule.program.program import Program
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import ScheduledSequence
from ferrule.utils.system import reserve_memory
from ferrule.weights.adapters import LowRank
from ferrule.weights.floats import BF16, Array

HALF_PANEL = 16  # rows, as in csrc/matrix.h
HalfPanels = NDArray[np.uint32]
NativeParts = list[tuple[int, int, HalfPanels, HalfPanels, int]]  # as AdapterPart in csrc/


class CpuAdapters(AdapterPool[NativeParts]):
    def __init__(
        self,
        cpu_model: _native.CpuModel,
        program: Program,
        plan: Plan,
        communicator: Communicator | None,
        heartbeat: NDArray[np.uint64],
    ) -> None:
        super().__init__(program, plan, communicator, heartbeat, BF16)
        self._cpu_model = cpu_model
        self._gated = {op.weight for op in program.ops if isinstance(op, Linear) and op.gate}
        cpu_model.enable_adapters(self.limits.slots, self.limits.rank, self.row_sets)
        for weight in self.weights:
            cpu_model.add_adapted_weight(len(weight.held.columns), len(weight.parts))

    def assign(self, scheduled: list[ScheduledSequence]) -> None:
        """Before each pass."""
        self._cpu_model.assign_adapters([slots.tolist() for slots in self.row_slots(scheduled)])

    def _pack(self, shares: list[LowRank]) -> NativeParts:
        arrays, first_halves = [], []
        for share in shares:
            weight = self.weights[share.weight]
            first_row = sum(map(len, weight.held.rows[: share.part]))
            if weight in self._gated:  # Its second half starts afresh, in the same panels.
                first_row = -(-first_row // HALF_PANEL) * HALF_PANEL
            first_half, skipped = divmod(first_row, HALF_PANEL)
            arrays += [half_panels(share.a, 0), half_panels(share.b, skipped)]
            first_halves.append(first_half)
        # A mapping of its own starts on a cache line, and returns to the system at the unload.
        size = sum(array.nbytes for array in arrays)
        memory, homes = np.frombuffer(reserve_memory(size or 4), np.uint32), []
        for array in arrays:
            homes.append(memory[: array.size].reshape(array.shape))
            homes[-1][:], memory = array, memory[array.size :]
        matrices = zip(shares, homes[::2], homes[1::2], first_halves, strict=True)
        return [(share.weight, share.part, a, b, first) for share, a, b, first in matrices]

    def _fill(self, slot: int, adapter: NativeParts | None) -> None:
        self._cpu_model.set_adapter(slot, adapter or [])


def half_panels(matrix: Array, skipped: int) -> HalfPanels:
    """As LoraPart in csrc/ops.h has it, after so many rows of zeros."""
    rows, columns = matrix.shape
    padding = (skipped, -(skipped + rows) % HALF_PANEL), (0, columns % 2)
    pairs = np.pad(matrix.view(np.uint16), padding).view(np.uint32)
    return pairs.reshape(-1, HALF_PANEL, pairs.shape[1]).swapaxes(1, 2)
