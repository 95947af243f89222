"""The kernels of sparse attention in plain torch, as `reference` has the others."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.torch.batch import Batch
from ferrule.backends.torch.cache import Layer
from ferrule.backends.torch.reference import MOST_SCORES, loaded
from ferrule.program.ops import Indexer


def choose(
    out: Tensor,
    q: Tensor,
    weights: Tensor | None,
    op: Indexer,
    scratch: Tensor,
    layer: Layer,
    batch: Batch,
) -> None:
    """`out` is [row, choice, top_k], `q` [row, head, dim], and `scratch` [row, choice, block]."""
    out.fill_(-1)
    for rows, indexes in _runs(batch, q.shape[1] * layer.pages.shape[1] * layer.keys.shape[2]):
        own = batch.positions[rows, None, None]
        keys = _read(layer.keys, layer, batch, rows, 0, indexes)
        scores = q[rows].double() @ keys.T
        if weights is not None:
            scores = weights[rows, None].double() @ scores.relu()
        positions = torch.arange(len(indexes), device=q.device)
        hidden = (positions > own) | (positions < own.clamp(max=int(op.skips_first)))
        scores = scores.float().masked_fill(hidden, 0)
        batch.faults[rows].masked_fill_(~scores.isfinite().flatten(1).all(1), 1)
        scores = scores.nan_to_num().masked_fill(hidden, -math.inf)
        scores = functional.pad(scores, (0, -len(indexes) % op.block), value=-math.inf)
        scores = scores.unflatten(2, (-1, op.block)).amax(3)
        behind = own // op.block - positions[: scores.shape[2]]
        scores.masked_fill_((behind >= 0) & (behind < op.local_blocks), math.inf)
        best, blocks = (x[..., : out.shape[2]] for x in scores.sort(descending=True, stable=True))
        rising = blocks.where(best > -math.inf, len(indexes)).sort().values
        out[rows, :, : rising.shape[2]] = rising.where(rising < len(indexes), -1)


def attend_chosen(
    out: Tensor, q: Tensor, chosen: Tensor, block: int, scale: float, layer: Layer, batch: Batch
) -> None:
    """`out` and `q` are [row, head, dim], and `chosen` is [row, KV head, top_k]."""
    _, kv_heads, top_k = chosen.shape
    heads, within = (torch.arange(n, device=q.device) for n in (kv_heads, block))
    for rows, indexes in _runs(batch, top_k * block * (kv_heads * q.shape[2] + q.shape[1])):
        own = batch.positions[rows, None, None]
        positions = (chosen[rows, :, :, None] * block + within).flatten(2)[..., : len(indexes)]
        hidden = (positions < 0) | (positions > own)
        # The first choice stands in for the missing ones, since a weight of 0 would not hide a NaN.
        at = indexes[positions.where(~hidden, positions[..., :1])]
        keys, values = (
            _read(pool, layer, batch, rows, heads[:, None], at)
            for pool in (layer.keys, layer.values)
        )
        scores = scale * q[rows].double().unflatten(1, (kv_heads, -1)) @ keys.mT
        weights = scores.masked_fill(hidden[:, :, None], -math.inf).softmax(3)
        out[rows] = (weights @ values).flatten(1, 2)


def _runs(batch: Batch, row_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Rows that share a past, with the index in their page table of each of its positions."""
    assert batch.spans is not None
    most_rows = MOST_SCORES // row_size or 1
    for span in batch.spans:
        past = torch.arange(span.start + span.plain, device=batch.positions.device)
        for first in range(0, span.plain, most_rows):
            end = min(first + most_rows, span.plain)
            yield slice(span.first + first, span.first + end), past[: span.start + end]
        for row in range(span.plain, span.rows):
            path = [row - span.plain + span.earlier]
            while (parent := int(batch.parents[span.tree + path[0]])) >= 0:
                path.insert(0, parent)
            indexes = torch.cat([past, len(past) + past.new_tensor(path)])
            yield slice(span.first + row, span.first + row + 1), indexes


def _read(
    pool: Tensor, layer: Layer, batch: Batch, rows: slice, heads: Tensor | int, indexes: Tensor
) -> Tensor:
    table, page_size = layer.pages[batch.owners[rows.start, 0]], pool.shape[2]
    return loaded(pool[table[indexes // page_size], heads, indexes % page_size])
