"""The kernels of sparse attention in plain torch, as `reference` has the others."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.torch.batch import Batch
from ferrule.backends.torch.cache import Entries, Layer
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
    entries: Entries | None = None,
) -> None:
    """`out` is [row, choice, top_k], `q` [row, head, dim], and `scratch` [row, choice, block]."""
    out.fill_(-1)
    context, ratio = layer.pages.shape[1] * layer.keys.shape[2], entries.ratio if entries else 1
    for rows, indexes in runs(batch, context * max(q.shape[1], layer.keys.shape[3] * (ratio > 1))):
        own, count = (batch.positions[rows, None, None] + 1) // ratio - 1, len(indexes) // ratio
        if not count:
            continue
        positions = torch.arange(count, device=q.device)
        if entries:
            keys, _ = read_entries(entries, batch, rows, indexes, positions[None])
        else:
            keys = read_slots(layer.keys, layer, batch, rows, 0, indexes)
        scores = q[rows].double() @ keys.mT
        if weights is not None:
            scores = weights[rows, None].double() @ scores.relu()
        hidden = (positions > own) | (positions < own.clamp(max=int(op.skips_first)))
        scores = scores.float().masked_fill(hidden, 0)
        batch.faults[rows].masked_fill_(~scores.isfinite().flatten(1).all(1), 1)
        scores = scores.nan_to_num().masked_fill(hidden, -math.inf)
        scores = functional.pad(scores, (0, -count % op.block), value=-math.inf)
        scores = scores.unflatten(2, (-1, op.block)).amax(3)
        behind = own // op.block - positions[: scores.shape[2]]
        scores.masked_fill_((behind >= 0) & (behind < op.local_blocks), math.inf)
        best, blocks = (x[..., : out.shape[2]] for x in scores.sort(descending=True, stable=True))
        rising = blocks.where(best > -math.inf, count).sort().values
        out[rows, :, : rising.shape[2]] = rising.where(rising < count, -1)


def attend_chosen(
    out: Tensor, q: Tensor, chosen: Tensor, block: int, scale: float, layer: Layer, batch: Batch
) -> None:
    """`out` and `q` are [row, head, dim], and `chosen` is [row, KV head, top_k]."""
    _, kv_heads, top_k = chosen.shape
    heads, within = (torch.arange(n, device=q.device) for n in (kv_heads, block))
    for rows, indexes in runs(batch, top_k * block * (kv_heads * q.shape[2] + q.shape[1])):
        own = batch.positions[rows, None, None]
        positions = (chosen[rows, :, :, None] * block + within).flatten(2)[..., : len(indexes)]
        hidden = (positions < 0) | (positions > own)
        # The first choice stands in for the missing ones, since a weight of 0 would not hide a NaN.
        at = indexes[positions.where(~hidden, positions[..., :1])]
        keys, values = (
            read_slots(pool, layer, batch, rows, heads[:, None], at)
            for pool in (layer.keys, layer.values)
        )
        scores = scale * q[rows].double().unflatten(1, (kv_heads, -1)) @ keys.mT
        weights = scores.masked_fill(hidden[:, :, None], -math.inf).softmax(3)
        out[rows] = (weights @ values).flatten(1, 2)


def runs(batch: Batch, row_size: int) -> Iterator[tuple[slice, Tensor]]:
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


def read_slots(
    pool: Tensor, layer: Layer, batch: Batch, rows: slice, heads: Tensor | int, indexes: Tensor
) -> Tensor:
    table, page_size = layer.pages[batch.owners[rows.start, 0]], pool.shape[2]
    return loaded(pool[table[indexes // page_size], heads, indexes % page_size])


def read_entries(
    entries: Entries, batch: Batch, rows: slice, indexes: Tensor, numbers: Tensor
) -> tuple[Tensor, Tensor]:
    """[row, number, dim], and which of those a row does not see. They are zeros."""
    (newest, layer, ratio), own = entries, batch.positions[rows, None]
    last = (own + 1) // ratio - 1
    unseen = (numbers < 0) | (numbers > last)
    places = ((numbers + 1) * ratio - 1)[..., None] + torch.arange(ratio, device=own.device)
    at = indexes[places.clamp(min=0).minimum(own[..., None])]
    found = read_slots(layer.keys, layer, batch, rows, 0, at).flatten(2)
    found = found.where((numbers != last)[..., None], newest[rows, None])
    return found.masked_fill(unseen[..., None], 0), unseen
