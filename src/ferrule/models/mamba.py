"""The Mamba-2 mixer, which Nemotron-H and Granite 4 share under config keys of their own."""

from typing import NamedTuple

from ferrule.models.config import LARGEST_COUNT, LARGEST_NUMBER, Config
from ferrule.program.builder import Builder
from ferrule.program.splits import KvHeads, QueryHeads, Row
from ferrule.program.values import Value

INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it


class MambaKeys(NamedTuple):
    heads: str
    head_dim: str
    groups: str  # of heads that share B and C, and a norm
    state_dim: str
    kernel: str
    conv_bias: str
    bias: str


def mamba2(b: Builder, c: Config, x: Value, keys: MambaKeys, eps: float) -> Value:
    heads, head_dim, groups, state_dim = (c.size(key, most=LARGEST_COUNT) for key in keys[:4])
    kernel = c.size(keys.kernel, least=2, most=LARGEST_COUNT)
    if heads % groups:
        c.refuse(keys.groups, f"a divisor of {keys.heads}, {heads}")
    _require_no_step_limit(c)
    bias, by_head = c.flag(keys.bias), QueryHeads(heads, groups)
    inner, shared = (heads * head_dim, by_head), (groups * state_dim, KvHeads(heads, groups))
    # The paper calls v, k and q by the letters x, B and C.
    z, v, k, q, dt = b.fused(
        "in_proj", x, inner, inner, shared, shared, (heads, by_head), bias=bias
    )
    conv_bias = c.flag(keys.conv_bias, True)
    v, k, q = b.short_conv("conv1d", v, k, q, kernel=kernel, bias=conv_bias, silu=True)
    gated = b.multiply(z, b.linear_attention(q, k, v, dt), "silu")
    return b.linear("out_proj", b.norm("norm", gated, eps, groups=groups), c.hidden, Row(), bias)


def _require_no_step_limit(c: Config) -> None:
    match c.items("time_step_limit"):
        case []:
            return
        case [0, int() | float() as most] if most >= LARGEST_NUMBER:
            return
        case [0, most] if most == INFINITY:
            return
    c.refuse("time_step_limit", "[0, Infinity]")
