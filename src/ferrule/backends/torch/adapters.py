"""LoRA adapters on a torch device. The slots are to the grouped product what experts are."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backends.adapters import NO_SLOT, AdapterPool
from ferrule.backends.collectives import Communicator
from ferrule.backends.torch.batch import Assignments, padded
from ferrule.backends.torch.cache import ELEMENTS
from ferrule.backends.torch.device import Device
from ferrule.backends.torch.kernel_set import Kernel
from ferrule.backends.torch.weights import Stack, copy_bytes
from ferrule.program.ops import Linear
from ferrule.program.program import Program
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import ScheduledSequence
from ferrule.weights.adapters import LowRank
from ferrule.weights.floats import DTYPES

Terms = Callable[[Tensor], Tensor | None]
"""From a linear's inputs to each row's B A x, or to None in a pass that has no adapter."""


class TorchAdapters(AdapterPool[list[LowRank]]):
    """Loaded adapters are on the host. A slot holds a copy, with zeros up to the highest rank."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        communicator: Communicator | None,
        heartbeat: NDArray[np.uint64],
        device: Device,
    ) -> None:
        super().__init__(program, plan, communicator, heartbeat, DTYPES[program.dtype])
        self._device, self._most_rows, self._rank = device, plan.most_rows, padded(self.limits.rank)
        self.active = False  # whether the pass has a row with an adapter

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=ELEMENTS[program.dtype], device=device.place)

        def stack(rows: int, columns: int) -> Stack:
            return Stack(columns, zeros(self.limits.slots, rows, columns))

        self._a = [stack(len(w.parts) * self._rank, len(w.held.columns)) for w in self.weights]
        self._b = [[stack(len(rows), self._rank) for rows in w.held.rows] for w in self.weights]
        self._shrunk = zeros(plan.most_rows * max((a.rows for a in self._a), default=0))
        self._terms = zeros(plan.most_rows * max((w.rows for w in self.weights), default=0))
        self._assignments = [
            Assignments.allocate(plan.most_rows, self.limits.slots, device.place)
            for _ in range(self.row_sets)
        ]

    def bind(self, op: Linear, product: Kernel) -> Terms | None:
        if not (place := self.place_of(op)):
            return None
        a, parts, assignments = self._a[place[0]], self._b[place[0]], self._assignments[place[1]]
        shrunk = self._shrunk[: self._most_rows * a.rows].view(self._most_rows, -1)
        terms = self._terms[: self._most_rows * op.weight.rows].view(self._most_rows, -1)
        ends = list(accumulate(b.rows for b in parts))[:-1]
        each = list(
            zip(parts, shrunk.split(self._rank, 1), terms.tensor_split(ends, 1), strict=True)
        )

        def compute(x: Tensor) -> Tensor | None:
            if not self.active:
                return None
            n = len(x)
            terms[:n].zero_()  # No product writes the base model's rows.
            product(shrunk[:n], x, a, assignments=assignments)
            for b, own_shrunk, own_terms in each:
                product(own_terms[:n], own_shrunk[:n], b, assignments=assignments)
            return terms[:n]

        return compute

    def assign(self, scheduled: list[ScheduledSequence], short_rows: int, rows: int) -> None:
        """Before each pass, which has so many `rows` of its own with the padding."""
        row_slots, none = self.row_slots(scheduled, short_rows), self.limits.slots
        self.active = bool(row_slots)
        for own, assignments in zip(row_slots, self._assignments, strict=False):
            slots = np.full(max(rows, len(own)), none, np.int32)
            slots[: len(own)] = np.where(own == NO_SLOT, none, own)
            ends = np.bincount(slots, minlength=none)[:none].cumsum()
            self._device.upload(assignments.experts, slots)
            self._device.upload(assignments.sorted, slots.argsort(kind="stable").astype(np.int32))
            self._device.upload(assignments.ends, ends.astype(np.int32))

    def _pack(self, shares: list[LowRank]) -> list[LowRank]:
        return shares

    def _fill(self, slot: int, adapter: list[LowRank] | None) -> None:
        if adapter is None:
            return
        for a, parts in zip(self._a, self._b, strict=True):
            for stack in (a, *parts):
                stack.values[slot].zero_()
        for weight, part, own_a, own_b in adapter:
            copy_bytes(self._a[weight].values[slot, part * self._rank :][: len(own_a)], own_a)
            wide = np.zeros((len(own_b), self._rank), own_b.dtype)
            wide[:, : len(own_a)] = own_b
            copy_bytes(self._b[weight][part].values[slot], wide)
