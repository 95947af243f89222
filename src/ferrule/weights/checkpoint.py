"""Finds the tensors that a program names, and accounts for every one in the checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.core.errors import StartError
from ferrule.core.program import ExpertWeights, HeadWeights, Parameter, Program, Vector, Weight
from ferrule.weights.floats import DTYPES, Array, convert, to_float32
from ferrule.weights.forms import Matrix
from ferrule.weights.tensors import list_tensors

# Tables that old checkpoints store and the config determines, and the copy of a tied head.
SPARE_ENDINGS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
HEAD = "lm_head.weight"


class Checkpoint:
    def __init__(self, folder: Path, program: Program) -> None:
        """Refuses a checkpoint that does not match the program, before any weight is read."""
        self._dtype = DTYPES[program.dtype]
        tensors = list_tensors(folder)
        for stored_as, wanted_as in program.renames:
            tensors = {name.replace(stored_as, wanted_as): t for name, t in tensors.items()}
        prefix = next((p for p in program.prefixes if any(n.startswith(p) for n in tensors)), "")
        self._tensors = {name.removeprefix(prefix): stored for name, stored in tensors.items()}
        wanted = {name: shape for w in program.weights for name, shape in self._shapes(w).items()}
        for name, shape in wanted.items():
            if name not in self._tensors:
                raise StartError(f"The tensor {name} is missing from {folder}.")
            if (found := self._tensors[name].shape) != shape:
                raise StartError(
                    f"The tensor {name} has the shape {list(found)}; "
                    f"config.json calls for {list(shape)}."
                )
        for name in sorted(self._tensors.keys() - wanted.keys()):
            if name != HEAD and not name.endswith(SPARE_ENDINGS):
                if not name.startswith(program.spare):
                    raise StartError(
                        f"The tensor {name} is left over: config.json has no use for it."
                    )

    def matrix(self, weight: Weight) -> Matrix:
        dtype = DTYPES["float32"] if weight.role == "router" else self._dtype
        parts = [convert(self._read(f"{part.module}.weight"), dtype) for part in weight.parts]
        if not weight.bias:
            return Matrix(parts, None)
        biases = [to_float32(self._read(f"{part.module}.bias")) for part in weight.parts]
        return Matrix(parts, np.concatenate(biases))

    def matrices(self, weights: ExpertWeights | HeadWeights) -> Iterator[Matrix]:
        """One for each expert, with the parts of `weights.weight`; or one for each head, dense."""
        weight = weights.weight
        if isinstance(weights, HeadWeights):
            whole = convert(self._read(f"{weight.parts[0].module}.weight"), self._dtype)
            for head in whole.reshape(weights.count, -1, weight.columns):
                rows = head[weights.first : weights.first + weights.rows]
                yield Matrix([np.ascontiguousarray(rows.T if weights.transposed else rows)])
        elif name := self._stacked(weights):
            ends = np.cumsum([part.rows for part in weight.parts[:-1]], dtype=int)
            for expert in self._read(name):
                yield Matrix(np.split(convert(expert, self._dtype), ends))
        else:
            yield from map(self.matrix, _experts(weights))

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        return to_float32(self._read(vector.name)) + np.float32(vector.offset)

    def _stacked(self, weights: ExpertWeights) -> str | None:
        return next((name for name in weights.stacked if name in self._tensors), None)

    def _read(self, name: str) -> Array:
        values = self._tensors[name].read()
        if values.dtype not in (*DTYPES.values(), np.float64):
            raise StartError(
                f"The tensor {name} holds {values.dtype}, not floats of 16 bits or more."
            )
        return values

    def _shapes(self, weight: Parameter) -> dict[str, tuple[int, ...]]:
        if isinstance(weight, Vector):
            return {weight.name: (weight.size,)}
        if isinstance(weight, HeadWeights):
            return self._shapes(weight.weight)
        if isinstance(weight, ExpertWeights):
            if name := self._stacked(weight):
                return {name: (weight.count, weight.weight.rows, weight.weight.columns)}
            return {n: s for expert in _experts(weight) for n, s in self._shapes(expert).items()}
        shapes: dict[str, tuple[int, ...]] = {}
        for part in weight.parts:
            shapes[f"{part.module}.weight"] = (part.rows, weight.columns)
            if weight.bias:
                shapes[f"{part.module}.bias"] = (part.rows,)
        return shapes


def _experts(weights: ExpertWeights) -> Iterator[Weight]:
    for index in range(weights.count):
        parts = (replace(part, module=part.module.format(index)) for part in weights.weight.parts)
        yield replace(weights.weight, parts=tuple(parts))
