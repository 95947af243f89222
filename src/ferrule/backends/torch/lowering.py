"""Turns a program into calls: allocates its buffers, uploads its weights, and binds each op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backends.progress import loading
from ferrule.backends.torch.batch import Batch, State
from ferrule.backends.torch.cache import ELEMENTS, Cache
from ferrule.backends.torch.toolkit import Toolkit
from ferrule.backends.torch.weights import Form, upload
from ferrule.core.errors import StartError
from ferrule.core.plan import Plan
from ferrule.core.program import (
    Angles,
    Attention,
    Embed,
    Linear,
    Norm,
    Op,
    Program,
    Select,
    Value,
    Weight,
)
from ferrule.weights.checkpoint import Checkpoint

Call = Callable[[Batch], None]


class Lowering:
    """The residual stream, the angles and the logits are fp32; other values have the model's type.

    A buffer may hold values of both types in turn, so it has memory for each that it needs.
    """

    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        plan: Plan,
        kit: Toolkit,
        state: State,
        cache: Cache,
    ) -> None:
        self.program, self.checkpoint, self.plan = program, checkpoint, plan
        self.kit, self.state, self.cache = kit, state, cache
        self.place, self.dtype = state.words.device, ELEMENTS[program.dtype]
        self._memory: dict[tuple[int, torch.dtype], Tensor] = {}
        self._current: dict[int, Tensor] = {}
        self._weights: dict[Weight, Form] = {}
        gated = [op.weight.rows for op in program.ops if isinstance(op, Linear) and op.gate]
        self._scratch = self._empty(plan.step_rows * max(gated, default=0), self.dtype)

    def lower(self, heartbeat: NDArray[np.uint64]) -> list[Call]:
        return [OPS[type(op)](self, op) for op in loading(self.program.ops, heartbeat)]

    def read(self, value: Value) -> Tensor:
        """All the plan's rows of a value that an earlier op wrote."""
        return self._current[value.buffer][:, value.offset : value.offset + value.width]

    def write(self, value: Value, dtype: torch.dtype | None = None) -> Tensor:
        key = value.buffer, dtype or self.dtype
        if key not in self._memory:
            buffer = self.program.buffers[value.buffer]
            rows = self.plan.logit_rows if buffer.logit_rows else self.plan.step_rows
            self._memory[key] = self._empty(rows * buffer.width, key[1]).view(rows, -1)
        self._current[value.buffer] = self._memory[key]
        return self.read(value)

    def scratch(self, width: int) -> Tensor:
        """Rows that last for one op."""
        return self._scratch[: self.plan.step_rows * width].view(self.plan.step_rows, width)

    def weight(self, weight: Weight) -> Form:
        if weight not in self._weights:
            matrix = self.checkpoint.matrix(weight)
            self._weights[weight] = upload(weight, matrix, self.dtype, self.kit, self.place)
        return self._weights[weight]

    def _empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.place)


def _embed(low: Lowering, op: Embed) -> Call:
    out, table, state = low.write(op.out, torch.float32), low.weight(op.table), low.state
    return lambda batch: table.embed(out[: batch.shape.rows], op.scale, batch, state)


def _angles(low: Lowering, op: Angles) -> Call:
    out = low.write(op.out, torch.float32)
    frequencies = torch.tensor(op.rope.frequencies, dtype=torch.float32, device=low.place)

    def call(batch: Batch) -> None:
        rows = out[: batch.shape.rows]
        cos, sin = rows.chunk(2, dim=1)
        torch.mul(batch.positions[:, None], frequencies, out=cos)
        torch.sin(cos, out=sin)
        cos.cos_()
        if op.rope.magnitude != 1:
            rows.mul_(op.rope.magnitude)

    return call


def _norm(low: Lowering, op: Norm) -> Call:
    x, add, norm = low.read(op.x), low.read(op.add) if op.add else None, low.kit.norm
    out = low.write(op.out, x.dtype if op.out.buffer == op.x.buffer else None)
    gain = torch.tensor(low.checkpoint.vector(op.gain), device=low.place)

    def call(batch: Batch) -> None:
        n = batch.shape.rows
        norm(out[:n], x[:n], None if add is None else add[:n], op.scale, gain, op.eps, batch.faults)

    return call


def _linear(low: Lowering, op: Linear) -> Call:
    x, weight = low.read(op.x), low.weight(op.weight)
    on_draws = low.program.buffers[op.out.buffer].logit_rows
    out = low.write(op.out, torch.float32 if op.out == low.program.logits else None)
    wide = low.scratch(op.weight.rows if op.gate else 0)

    def call(batch: Batch) -> None:
        if n := batch.shape.draws if on_draws else batch.shape.rows:
            weight.multiply(out[:n], x[:n], op.scale, op.gate, wide[:n])

    return call


def _attention(low: Lowering, op: Attention) -> Call:
    q, k = _by_head(low.read(op.q), op.q), _by_head(low.read(op.k), op.k)
    v = _by_head(low.read(op.v), op.v) if op.v else k[:, :, :0]  # a latent's key holds its value
    angles, out = low.read(op.angles), _by_head(low.write(op.out), op.out)
    layer, kit = low.cache.layer(op.layer), low.kit

    def call(batch: Batch) -> None:
        n = batch.shape.rows
        kit.rotate_and_store(q[:n], k[:n], v[:n], angles[:n], op.interleaved, layer, batch)
        kit.attend(out[:n], q[:n], op.scale, op.window, layer, batch)

    return call


def _select(low: Lowering, op: Select) -> Call:
    x = low.read(op.x)
    out = low.write(op.out, x.dtype)

    def call(batch: Batch) -> None:
        torch.index_select(x, 0, batch.picks, out=out[: batch.shape.draws])

    return call


def _by_head(rows: Tensor, value: Value) -> Tensor:
    return rows.view(len(rows), value.heads, value.head_dim)


OPS: dict[type[Op], Callable[[Lowering, Any], Call]] = {
    Embed: _embed,
    Angles: _angles,
    Norm: _norm,
    Linear: _linear,
    Attention: _attention,
    Select: _select,
}


def check_ops(program: Program) -> None:
    if unknown := sorted({type(op).__name__ for op in program.ops if type(op) not in OPS}):
        raise StartError(
            f"The torch executor lacks this model's {' and '.join(unknown)} ops; "
            "use --executor native."
        )
