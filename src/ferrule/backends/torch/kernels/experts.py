"""What surrounds the experts' products: routing, sorting by expert, and the final sum."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backends.torch.batch import LARGEST_RANK, Assignments
from ferrule.backends.torch.kernels.activations import softplus
from ferrule.program.rules import Routing

BLOCK = 1024
OUT = tl.constexpr(-math.inf)  # the rank of an expert that is taken, or does not compete
LARGEST = tl.constexpr(LARGEST_RANK)


def route(
    assignments: Assignments,
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    faults: Tensor,
    scales: Tensor | None = None,
    listed: Tensor | None = None,
) -> None:
    (rows, experts), power = logits.shape, triton.next_power_of_2
    _route[(rows,)](
        assignments.experts, assignments.weights, logits, bias, scales, listed, faults,
        logits.stride(0), 0 if listed is None else listed.stride(0), routing.scale,
        TOP_K=routing.top_k, SCORE=routing.score, NORMALIZE=routing.normalize,
        GROUPS=routing.groups, SIZE=experts // routing.groups, KEPT=routing.kept_groups,
        BEST=routing.group_best, GROUP_BLOCK=power(routing.groups),
        SIZE_BLOCK=power(experts // routing.groups), TOP_BLOCK=power(routing.top_k), num_warps=1,
    )  # fmt: skip
    _sort[(experts,)](
        assignments.sorted, assignments.ends, assignments.experts, rows * routing.top_k, BLOCK=BLOCK
    )


@triton.jit
def _first_best(ranks, numbers):
    return tl.min(tl.where(ranks == tl.max(ranks), numbers, 2**30))


@triton.jit
def _route(
    chosen, weights, logits, bias, scales, listed, faults, logits_stride, listed_stride, scale,
    TOP_K: tl.constexpr, SCORE: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, TOP_BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups, within = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    live = (groups[:, None] < GROUPS) & (within < SIZE)
    experts = tl.where(live, groups[:, None] * SIZE + within, GROUPS * SIZE)
    x = tl.load(logits + row * logits_stride + experts, live, OUT)
    if SCORE == "sigmoid":
        scores = tl.sigmoid(x)
    elif SCORE == "sqrtsoftplus":
        scores = tl.sqrt(softplus(x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, live, 0)
    if listed is not None:  # An expert ranks by how often it is listed, and weighs in as often.
        ranks = tl.zeros_like(scores)
        for i in tl.static_range(TOP_K):
            ranks += (tl.load(listed + row * listed_stride + i) == experts).to(tl.float32)
        scores *= ranks
    ranks = tl.where(live, tl.where(ranks > -LARGEST, tl.minimum(ranks, LARGEST), -LARGEST), OUT)

    if KEPT < GROUPS:
        merits = tl.max(ranks, 1)
        if BEST == 2:
            first = tl.min(tl.where(ranks == merits[:, None], within, SIZE_BLOCK), 1)
            merits += tl.max(tl.where(within == first[:, None], OUT, ranks), 1)
        for _ in range(KEPT):
            merits = tl.where(groups == _first_best(merits, groups), OUT, merits)
        ranks = tl.where(merits[:, None] == OUT, ranks, OUT)

    places = tl.arange(0, TOP_BLOCK)
    winners, shares = tl.zeros((TOP_BLOCK,), tl.int32), tl.zeros((TOP_BLOCK,), tl.float32)
    for place in range(TOP_K):
        best = _first_best(ranks, experts)
        winners = tl.where(places == place, best, winners)
        shares = tl.where(places == place, tl.sum(tl.where(experts == best, scores, 0.0)), shares)
        ranks = tl.where(experts == best, OUT, ranks)
    total = tl.sum(shares)
    if NORMALIZE:
        shares /= total + 1e-20
    if scales is not None:
        shares *= tl.load(scales + winners)
    tl.store(faults + row, 1, total != total)
    tl.store(chosen + row * TOP_K + places, winners, places < TOP_K)
    tl.store(weights + row * TOP_K + places, shares * scale, places < TOP_K)


@triton.jit(do_not_specialize=["count"])
def _sort(ordered, ends, chosen, count, BLOCK: tl.constexpr):
    """A program counts the assignments of lower experts, and lists its own expert's after those."""
    expert = tl.program_id(0)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        assignments = start + tl.arange(0, BLOCK)
        lower += (tl.load(chosen + assignments, assignments < count, expert) < expert).to(tl.int32)
    end = tl.sum(lower)
    for start in range(0, count, BLOCK):
        assignments = start + tl.arange(0, BLOCK)
        own = tl.load(chosen + assignments, assignments < count, -1) == expert
        tl.store(ordered + end + tl.cumsum(own.to(tl.int32), 0) - 1, assignments, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + expert, end)


def combine(out: Tensor, results: Tensor, assignments: Assignments, shared: Tensor | None) -> None:
    rows, width = out.shape
    _combine[rows, triton.cdiv(width, BLOCK)](
        out, results, assignments.weights, shared, out.stride(0),
        0 if shared is None else shared.stride(0),
        WIDTH=width, TOP_K=len(results) // rows, BLOCK=BLOCK,
    )  # fmt: skip


@triton.jit
def _combine(
    out, results, weights, shared, out_stride, shared_stride,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        assignment = row * TOP_K + place
        result = tl.load(results + assignment * WIDTH + columns, live).to(tl.float32)
        total += result * tl.load(weights + assignment)
    if shared is not None:
        total += tl.load(shared + row * shared_stride + columns, live).to(tl.float32)
    tl.store(out + row * out_stride + columns, total, live)
