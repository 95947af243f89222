"""The choices that ops carry as data: activations, RoPE, masks, routing and pooling."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PoolingMode = Literal["cls", "mean", "max", "last"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + shift), where g = min(gate, limit)."""

    limit: float
    alpha: float = 1.0
    shift: float = 0.0
    after_silu: bool = False  # the limit applies to silu(gate) instead, as in Step


@dataclass(frozen=True)
class SoftCap:
    """limit * tanh(x / limit)"""

    limit: float


Activation = Literal["silu", "gelu_tanh", "gelu", "relu2", "sigmoid"] | ClampedSwiglu | SoftCap


class Curve(NamedTuple):
    """An activation as kernels take it."""

    function: str
    limit: float = 0.0
    alpha: float = 1.0
    shift: float = 0.0

    @staticmethod
    def of(activation: Activation | None) -> "Curve":
        match activation:
            case ClampedSwiglu(limit, alpha, shift, after_silu):
                return Curve(
                    "clamped_silu" if after_silu else "clamped_swiglu", limit, alpha, shift
                )
            case SoftCap(limit):
                return Curve("soft_cap", limit)
        return Curve(activation or "identity")


@dataclass(frozen=True)
class Rope:
    """Rotates 2 * len(frequencies) dims of a head: pair j by position * frequencies[j]."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies both cosine and sine
    interleaved: bool = False  # pairs are (2j, 2j + 1), not (j, j + half)
    leading: bool = True  # they are the head's first dims, not its last
    # If any, which of a row's three positions turns each pair: 0 is time, 1 a picture's row and 2
    # its column. They are equal for text.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Mask:
    """Which positions a row attends to.

    A window holds the last `size` positions, the row's own included. A chunk begins at each
    multiple of `size`, so it lies within the window of that size.

    A row sees no later one, unless the mask is `bidirectional` and both lie in one of their
    sequence's spans. A window then reaches as far ahead as it does back.
    """

    kind: Literal["causal", "window", "chunked"] = "causal"
    size: int = 0
    bidirectional: bool = False

    def oldest(self, position: int) -> int:
        """The first position that a row sees."""
        if self.kind == "chunked":
            return position - position % self.size
        return max(0, position + 1 - self.size) if self.size else 0


@dataclass(frozen=True)
class TemperatureTuning:
    """Multiplies a row's scores by 1 + scale * ln(1 + (position + 1) // period)."""

    scale: float
    period: int


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose experts. Ties go to the lower number.

    A score is the function `score` of the logits. Experts rank by score plus any bias. They
    form consecutive groups, ranked by the sum of each one's `group_best` best; only the
    `kept_groups` best groups compete. The `top_k` winners weigh in with their scores, without the
    bias: divided by their sum if `normalize`, then times `scale`.
    """

    top_k: int
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: Literal[1, 2] = 1
    weighs_input: bool = False  # the one chosen expert's input is weighted, and not its result
