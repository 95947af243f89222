"""Weights on the device. They keep the form in which the checkpoint hands them over."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.weights.floats import Array
from ferrule.weights.forms import CODE_BITS, CODE_VALUES, Code, Matrix, Quantized


@dataclass
class Stack:
    """Matrices of one shape and form: a linear's one, or one for each head or expert.

    Each tensor is [matrix, row, ...], and means what its namesake does in `Quantized`.
    """

    columns: int
    values: Tensor  # floats, or the codes
    bias: Tensor | None = None
    code: Code | None = None
    group: int = 0
    scales: Tensor | None = None
    row_scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # [matrix, column]

    def expand(self, matrix: int, rows: Tensor | slice = slice(None)) -> Tensor:
        """Some rows of one matrix, as floats."""
        values = self.values[matrix, rows]
        if not self.code:
            return values
        assert self.scales is not None
        assert self.row_scales is not None
        if CODE_BITS[self.code] == 4:
            values = torch.stack([values & 15, values >> 4], -1).flatten(1)
        table = torch.tensor(CODE_VALUES[self.code], device=values.device)
        values = table[values[:, : self.columns].int()]
        groups = torch.arange(self.columns, device=values.device) // self.group
        if self.code == "int4":
            values -= 8 if self.zeros is None else self.zeros[matrix, rows][:, groups]
        values *= (self.scales[matrix, rows] * self.row_scales[matrix, rows][:, None])[:, groups]
        return values if self.order is None else values[:, self.order[matrix].argsort()]


def upload(
    matrices: Iterable[Matrix], count: int, dtype: torch.dtype, place: torch.device
) -> Stack:
    """Each part goes from the file's mapping straight to its place, a matrix at a time."""
    stack = None
    for index, matrix in enumerate(matrices):
        stack = stack or _allocate(matrix, count, dtype, place)
        first = 0
        for part in matrix.parts:
            for name, array in _arrays(part).items():
                _copy(getattr(stack, name)[index, first : first + len(array)], array)
            first += len(array)
        if stack.bias is not None:
            stack.bias[index] = torch.tensor(matrix.bias)
        if isinstance(part, Quantized) and part.order is not None:
            if stack.order is None:
                stack.order = torch.arange(part.columns, device=place).int().repeat(count, 1)
            stack.order[index] = torch.tensor(part.order)
    assert stack
    return stack


def _copy(home: Tensor, array: Array) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is read-only
        home.view(-1).view(torch.uint8).copy_(torch.from_numpy(array.reshape(-1).view(np.uint8)))


def _arrays(part: Array | Quantized) -> dict[str, Array]:
    if not isinstance(part, Quantized):
        return {"values": part}
    arrays = {"values": part.codes, "scales": part.scales, "row_scales": part.row_scales}
    return arrays if part.zeros is None else arrays | {"zeros": part.zeros}


def _allocate(matrix: Matrix, count: int, dtype: torch.dtype, place: torch.device) -> Stack:
    part, rows = matrix.parts[0], sum(len(_arrays(p)["values"]) for p in matrix.parts)

    def room(array: Array, element: torch.dtype) -> Tensor:
        return torch.empty(count, rows, *array.shape[1:], dtype=element, device=place)

    bias = None if matrix.bias is None else room(matrix.bias, dtype)
    if not isinstance(part, Quantized):
        return Stack(part.shape[1], room(part, dtype), bias)
    tensors: dict[str, Any] = {
        name: room(array, getattr(torch, array.dtype.name)) for name, array in _arrays(part).items()
    }
    return Stack(part.columns, bias=bias, code=part.code, group=part.group, **tensors)
