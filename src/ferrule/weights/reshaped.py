"""Matrices that a checkpoint stores in another shape, such as a convolution's kernel."""

from functools import partial

import numpy as np

from ferrule.program.parameters import Reshape, Weight
from ferrule.program.program import Program
from ferrule.utils.errors import StartError
from ferrule.weights.floats import Array
from ferrule.weights.stored import FLOATS, Stored


def as_matrices(program: Program, tensors: dict[str, Stored], prefix: str) -> None:
    """Replaces each such tensor with a view of it, as its module's weight."""
    weights = (weight for weight in program.weights if isinstance(weight, Weight))
    for part, columns in ((part, weight.columns) for weight in weights for part in weight.parts):
        if not (how := part.stored):
            continue
        stored = tensors.pop(name := prefix + how.tensor, None)
        if not stored or stored.type not in FLOATS or tuple(stored.shape) != how.shape:
            found = f"holds {list(stored.shape)} of {stored.type}" if stored else "is missing"
            raise StartError(
                f"The tensor {name} {found}; config.json calls for {list(how.shape)} floats."
            )
        read = partial(_read, stored, how, columns)
        tensors[f"{prefix}{part.module}.weight"] = Stored((part.rows, columns), stored.type, read)


def _read(stored: Stored, how: Reshape, columns: int) -> Array:
    values = stored.read().reshape(how.view or how.shape).transpose(how.axes)
    return np.ascontiguousarray(values).reshape(-1, columns)
