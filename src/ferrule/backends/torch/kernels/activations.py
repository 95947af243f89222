"""The activation functions, by themselves and as gates. A NaN stays one in each."""

import triton
import triton.language as tl

from ferrule.program.rules import Activation, Curve


def constants(activation: Activation | None) -> dict[str, object]:
    """What a kernel hands on to `activate` or `gated`."""
    return {name.upper(): value for name, value in Curve.of(activation)._asdict().items()}


@triton.jit
def activate(x, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr):
    """tanh(y) is 2 sigmoid(2 y) - 1."""
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "soft_cap":
        x = (2 * tl.sigmoid(x * (2 / LIMIT)) - 1) * LIMIT
    elif FUNCTION == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x * tl.sigmoid(x * ALPHA)
    elif FUNCTION == "clamped_silu":
        x = x * tl.sigmoid(x)
        x = tl.where(x > LIMIT, LIMIT, x)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def gated(
    x, up, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr
):
    if FUNCTION == "clamped_swiglu" or FUNCTION == "clamped_silu":
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + SHIFT
    return activate(x, FUNCTION, LIMIT, ALPHA) * up


@triton.jit
def softplus(x):
    """ln(1 + e^x). Where 1 + small would round much of `small` away, the series takes over."""
    small = tl.exp(-tl.abs(x))
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + rest
