"""Weights on the device: one class for each form that a matrix can have in memory."""

import warnings
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ferrule.backends.torch.batch import Batch, State
from ferrule.backends.torch.toolkit import Toolkit
from ferrule.core.errors import StartError
from ferrule.core.program import Activation, Weight
from ferrule.weights.forms import Matrix


class Form(Protocol):
    def multiply(
        self, out: Tensor, x: Tensor, scale: float, gate: Activation | None, wide: Tensor
    ) -> None:
        """The Linear op. With a gate, `wide` has room for the product before it."""

    def embed(self, out: Tensor, scale: float, batch: Batch, state: State) -> None:
        """The Embed op."""


@dataclass(frozen=True)
class Dense:
    kit: Toolkit
    values: Tensor
    bias: Tensor | None

    def multiply(
        self, out: Tensor, x: Tensor, scale: float, gate: Activation | None, wide: Tensor
    ) -> None:
        if self.kit.compiled and out.dtype == x.dtype and len(x) in self.kit.compiled_rows:
            self.kit.compiled(out, x, self.values, self.bias, scale, gate)
            return
        product = wide if gate else out
        # Torch's products keep their inputs' type, and pick their order of sums by the batch.
        if self.kit.own_products or out.dtype != x.dtype:
            self.kit.product(product, x, self.values, self.bias, scale)
        elif self.bias is not None:
            torch.addmm(self.bias, x, self.values.T, beta=scale, alpha=scale, out=product)
        else:
            product.addmm_(x, self.values.T, beta=0, alpha=scale)
        if gate:
            self.kit.gate(out, product, gate)

    def embed(self, out: Tensor, scale: float, batch: Batch, state: State) -> None:
        self.kit.embed(out, self.values, scale, batch, state)


def upload(
    weight: Weight, matrix: Matrix, dtype: torch.dtype, kit: Toolkit, place: torch.device
) -> Form:
    """Each part goes from the file's mapping straight to its place on the device."""
    parts = [part for part in matrix.parts if isinstance(part, np.ndarray)]
    if not parts:
        raise StartError("The torch executor lacks quantized weights; use --executor native.")
    values = torch.empty(weight.rows, weight.columns, dtype=dtype, device=place)
    homes = torch.split(values.view(torch.uint8), [part.rows for part in weight.parts])
    for home, part in zip(homes, parts, strict=True):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is read-only
            home.copy_(torch.from_numpy(part.view(np.uint8)))
    bias = None if matrix.bias is None else torch.tensor(matrix.bias).to(place, dtype)
    return Dense(kit, values, bias)
