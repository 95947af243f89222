"""Mamba-2 and the gated delta rule. A program keeps a strip of one head's state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backends.torch.kernels.activations import softplus
from ferrule.backends.torch.kernels.recurrence import begin_row, end_row, update_range
from ferrule.backends.torch.states import LayerStates

TILE = 4096  # elements of a state in one program: 32 for each thread of four warps


def linear_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    rates: Tensor,
    dt_bias: Tensor,
    skip: Tensor | None,
    key_dim: int,
    states: LayerStates,
) -> None:
    heads, keys = len(rates), triton.next_power_of_2(key_dim)
    value_dim = v.shape[1] // heads
    columns = min(max(TILE // keys, 1), triton.next_power_of_2(value_dim))
    _linear_attention[states.sequences, heads, triton.cdiv(value_dim, columns)](
        out, q, k, v, dt, beta, rates, dt_bias, skip, *states.arguments,
        out.stride(0), q.stride(0), k.stride(0), v.stride(0), dt.stride(0),
        0 if beta is None else beta.stride(0),
        GROUP=heads * key_dim // k.shape[1], KEY_DIM=key_dim, VALUE_DIM=value_dim,
        KEYS=keys, COLUMNS=columns,
    )  # fmt: skip


@triton.jit
def _linear_attention(
    out, q, k, v, dt, beta, rates, dt_bias, skip, pool, stride, runs, updates,
    out_stride, q_stride, k_stride, v_stride, dt_stride, beta_stride,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A head's state is [value_dim, key_dim], so that each sum runs along memory."""
    head = tl.program_id(1)
    dims, columns = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = dims < KEY_DIM, columns < VALUE_DIM
    keys, values = head // GROUP * KEY_DIM + dims, head * VALUE_DIM + columns
    at, mask = pool + values[:, None] * KEY_DIM + dims[None, :], is_value[:, None] & is_key[None, :]
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    state = tl.zeros((COLUMNS, KEYS), tl.float32)
    first, end = update_range(runs)
    for update in range(first, end):
        state, row = begin_row(state, at, mask, stride, updates, update)
        query = tl.load(q + row * q_stride + keys, is_key, 0).to(tl.float32)
        key = tl.load(k + row * k_stride + keys, is_key, 0).to(tl.float32)
        value = tl.load(v + row * v_stride + values, is_value, 0).to(tl.float32)
        step = softplus(tl.load(dt + row * dt_stride + head).to(tl.float32) + bias)
        state *= tl.exp(-rate * step)
        if beta is None:
            change = step * value
        else:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = tl.sigmoid(tl.load(beta + row * beta_stride + head).to(tl.float32))
            change = strength * (value - tl.sum(state * key[None, :], 1))
        state += change[:, None] * key[None, :]
        result = tl.sum(state * query[None, :], 1)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + row * out_stride + values, result, is_value)
        end_row(state, at, mask, stride, updates, update)
