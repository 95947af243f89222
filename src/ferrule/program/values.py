"""What ops read and write: buffers, their columns, and the inputs that a step supplies."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bfloat16", "float16", "float32"]
Rows = Literal["step", "logit", "gathered"]
"""A row for each token of a step, for each that gets logits, or for each that other ranks send."""


@dataclass(frozen=True)
class Buffer:
    width: int
    rows: Rows = "step"


@dataclass(frozen=True)
class Value:
    """Columns [offset, offset + width) of a buffer, in `heads` equal parts."""

    buffer: int
    width: int
    offset: int = 0
    heads: int = 1

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def front(self, width: int) -> "Value":
        return Value(self.buffer, width, self.offset)

    def __rmul__(self, factor: float) -> "Scaled":
        return Scaled(self, factor)


@dataclass(frozen=True)
class Input:
    """Something that the step supplies for each row, and that is in none of the buffers."""

    name: str
    size: int  # how many different ids there are, or a vector's width


@dataclass(frozen=True)
class Scaled:
    value: Value
    factor: float
