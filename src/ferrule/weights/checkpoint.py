"""Finds the tensors that a program names, and accounts for every one in the checkpoint."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.core.errors import StartError
from ferrule.core.program import Program, Vector, Weight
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
        self._tensors = list_tensors(folder)
        wanted = {name: shape for w in program.weights for name, shape in _shapes(w).items()}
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
                raise StartError(f"The tensor {name} is left over: config.json has no use for it.")

    def matrix(self, weight: Weight) -> Matrix:
        parts = [convert(self._read(f"{part.module}.weight"), self._dtype) for part in weight.parts]
        if not weight.bias:
            return Matrix(parts, None)
        biases = [to_float32(self._read(f"{part.module}.bias")) for part in weight.parts]
        return Matrix(parts, np.concatenate(biases))

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        return to_float32(self._read(vector.name)) + np.float32(vector.offset)

    def _read(self, name: str) -> Array:
        values = self._tensors[name].read()
        if values.dtype not in (*DTYPES.values(), np.float64):
            raise StartError(
                f"The tensor {name} holds {values.dtype}, not floats of 16 bits or more."
            )
        return values


def _shapes(weight: Weight | Vector) -> dict[str, tuple[int, ...]]:
    if isinstance(weight, Vector):
        return {weight.name: (weight.size,)}
    shapes: dict[str, tuple[int, ...]] = {}
    for part in weight.parts:
        shapes[f"{part.module}.weight"] = (part.rows, weight.columns)
        if weight.bias:
            shapes[f"{part.module}.bias"] = (part.rows,)
    return shapes
