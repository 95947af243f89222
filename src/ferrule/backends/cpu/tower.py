"""A vision tower's programs on the native executor."""

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu.lowering import Lowered
from ferrule.backends.cpu.steps import native_step
from ferrule.program.ops import LoadInput
from ferrule.program.program import Program
from ferrule.program.values import Value
from ferrule.protocol.step import Step
from ferrule.weights.floats import BF16, convert

Floats = NDArray[np.float32]


class NativePass:
    def __init__(self, program: Program, lowered: Lowered) -> None:
        self._lowered, self._outputs = lowered, program.outputs
        self._inputs = {op.source.name: op.out for op in program.ops if isinstance(op, LoadInput)}

    def write(self, name: str, rows: Floats) -> None:
        self._rows(self._inputs[name], len(rows))[:] = rows

    def read(self, name: str, count: int) -> Floats:
        return self._rows(self._outputs[name], count)

    def run(self, step: Step, first_op: int, end_op: int) -> None:
        self._lowered.cpu_model.forward_part(*native_step(step), first_op, end_op)

    def _rows(self, value: Value, count: int) -> Floats:
        buffer = self._lowered.buffers[value.buffer]
        return buffer[:count, value.offset : value.offset + value.width]


def store_features(features: NDArray[np.uint16], slots: list[int], rows: Floats) -> None:
    features[slots] = convert(np.ascontiguousarray(rows), BF16).view(np.uint16)
