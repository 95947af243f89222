"""Hyper-connections: the weights of the residual streams, and their mixing."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.program.ops import StreamWeights

BLOCK = 1024


def stream_weights(
    out: Tensor, x: Tensor, logits: Tensor, scales: Tensor, bias: Tensor, op: StreamWeights
) -> None:
    _stream_weights[(len(x),)](
        out, x, logits, scales, bias, out.stride(0), x.stride(0), logits.stride(0),
        op.eps, op.norm_eps, WIDTH=x.shape[1], N=op.x.heads,
        N_BLOCK=triton.next_power_of_2(op.x.heads), ITERATIONS=op.iterations, BLOCK=4 * BLOCK,
    )  # fmt: skip


@triton.jit
def _stream_weights(
    out, x, logits, scales, bias, out_stride, x_stride, logits_stride, eps, norm_eps,
    WIDTH: tl.constexpr, N: tl.constexpr, N_BLOCK: tl.constexpr, ITERATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row, squares = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_stride + columns, columns < WIDTH, 0).to(tl.float32)
        squares += values * values
    norm = tl.rsqrt(tl.sum(squares) / WIDTH + norm_eps)
    out += row * out_stride
    logits += row * logits_stride
    at = tl.arange(0, N_BLOCK)
    live = at < N
    pre = _scaled(logits, bias, at, live, norm * tl.load(scales))
    tl.store(out + at, tl.sigmoid(pre) + eps, live)
    if ITERATIONS:
        post = _scaled(logits, bias, N + at, live, norm * tl.load(scales + 1))
        tl.store(out + N + at, 2 * tl.sigmoid(post), live)
        cells, inside = 2 * N + at[:, None] * N + at[None, :], live[:, None] & live[None, :]
        comb = _scaled(logits, bias, cells, inside, norm * tl.load(scales + 2))
        comb = tl.where(live[None, :], comb, -float("inf"))
        comb = tl.exp(comb - tl.max(comb, 1, keep_dims=True))
        comb = tl.where(inside, comb / tl.sum(comb, 1, keep_dims=True) + eps, 0.0)
        for iteration in range(ITERATIONS):
            if iteration > 0:
                comb = tl.where(inside, comb / (tl.sum(comb, 1, keep_dims=True) + eps), 0.0)
            comb = tl.where(inside, comb / (tl.sum(comb, 0, keep_dims=True) + eps), 0.0)
        tl.store(out + cells, comb, inside)


@triton.jit
def _scaled(logits, bias, at, live, scale):
    return tl.load(logits + at, live, 0) * scale + tl.load(bias + at, live, 0)


def mix_streams(
    out: Tensor, x: Tensor, weights: Tensor, add: Tensor | None, gates: Tensor | None
) -> None:
    (rows, streams, width), outputs = x.shape, out.shape[1]
    _mix_streams[rows, triton.cdiv(width, BLOCK)](
        out, x, weights, add, gates, out.stride(0), x.stride(0), weights.stride(0),
        0 if add is None else add.stride(0), 0 if gates is None else gates.stride(0),
        WIDTH=width, STREAMS=streams, OUTPUTS=outputs,
        OUTPUTS_BLOCK=triton.next_power_of_2(outputs), BLOCK=BLOCK,
    )  # fmt: skip


@triton.jit
def _mix_streams(
    out, x, weights, add, gates, out_stride, x_stride, weights_stride, add_stride, gates_stride,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, OUTPUTS: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, to = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS_BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live, total = columns < WIDTH, tl.zeros((OUTPUTS_BLOCK, BLOCK), tl.float32)
    if add is not None:
        gate = tl.load(gates + row * gates_stride + to, to < OUTPUTS, 0)
        total += gate * tl.load(add + row * add_stride + columns, live, 0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        weight = tl.load(weights + row * weights_stride + stream * OUTPUTS + to, to < OUTPUTS, 0)
        values = tl.load(x + row * x_stride + stream * WIDTH + columns, live, 0)
        total += weight * values.to(tl.float32)
    tl.store(out + row * out_stride + to * WIDTH + columns, total, live & (to < OUTPUTS))
