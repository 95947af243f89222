"""The kernels of hyper-connections and of compressed attention, in plain torch."""

import math

import torch
from torch import Tensor

from ferrule.backends.torch.batch import Batch
from ferrule.backends.torch.cache import Entries, Layer, Scoring
from ferrule.backends.torch.reference import rotate_and_store
from ferrule.backends.torch.sparse_reference import read_entries, read_slots, runs
from ferrule.backends.torch.states import LayerStates
from ferrule.program.ops import StreamWeights


def stream_weights(
    out: Tensor, x: Tensor, logits: Tensor, scales: Tensor, bias: Tensor, op: StreamWeights
) -> None:
    n, normed = op.x.heads, logits * (x.float().square().mean(1, True) + op.norm_eps).rsqrt()
    out[:, :n] = (normed[:, :n] * scales[0] + bias[:n]).sigmoid() + op.eps
    if not op.iterations:
        return
    out[:, n : 2 * n] = 2 * (normed[:, n : 2 * n] * scales[1] + bias[n : 2 * n]).sigmoid()
    comb = (normed[:, 2 * n :] * scales[2] + bias[2 * n :]).view(-1, n, n).softmax(2) + op.eps
    for axis in ([2, 1] * op.iterations)[1:]:
        comb = comb / (comb.sum(axis, keepdim=True) + op.eps)
    out[:, 2 * n :] = comb.flatten(1)


def mix_streams(
    out: Tensor, x: Tensor, weights: Tensor, add: Tensor | None, gates: Tensor | None
) -> None:
    """`out` and `x` are [row, stream, column]."""
    mixed = weights.double().unflatten(1, (x.shape[1], -1)).mT @ x.double()
    out.copy_(mixed if add is None or gates is None else mixed + gates[..., None] * add[:, None])


def compress(
    out: Tensor, values: Tensor, scores: Tensor, position_bias: Tensor, states: LayerStates
) -> None:
    """`position_bias` is [place in a group, column]."""
    ratio, dim = len(position_bias), out.shape[1]
    for row, state in states.walk():
        place = int(state[0, 0].nan_to_num().clamp(0, ratio - 1))
        groups = state[2:].view(-1, 3, dim)
        score, value = (
            x.view(-1, dim).flip(0) for x in (scores[row] + position_bias[place], values[row])
        )
        peak, total, summed = groups.unbind(1)
        before = score.where(total == 0, peak)
        peak[:] = before.maximum(score)
        fading, weight = (before - peak).exp(), (score - peak).exp()
        total[:], summed[:] = total * fading + weight, summed * fading + weight * value
        unsound = 0 * state[0] + (0 * summed).sum(0)
        state[0] = (place + 1) % ratio
        if place == ratio - 1:
            state[1] = summed[0] / total[0]
            groups[:] = torch.cat([groups[1:], torch.zeros_like(groups[:1])])
        out[row] = state[1] + unsound


def store_entry(entries: Entries, x: Tensor, angles: Tensor, batch: Batch) -> None:
    out, layer, ratio = entries
    head, rows = out.copy_(x)[:, None], torch.arange(len(x), device=x.device)
    rotate_and_store(head, head[:, :0], head[:, :0], angles, True, layer, batch)
    piece = out.unflatten(1, (ratio, -1))[rows, (batch.positions[rows] + 1) % ratio, None]
    rotate_and_store(piece[:, :0], piece, piece[:, :0], angles[:, :0], True, layer, batch)


def attend_compressed(
    out: Tensor,
    q: Tensor,
    scoring: Scoring,
    layer: Layer,
    entries: Entries | None,
    chosen: Tensor | None,
    batch: Batch,
) -> None:
    """`out` and `q` are [row, head, dim], and `chosen` is [row, top_k]."""
    assert scoring.sinks is not None
    context, window = layer.pages.shape[1] * layer.keys.shape[2], scoring.mask.size
    most = context // entries.ratio if entries else 0
    most = most if chosen is None else chosen.shape[1]
    for rows, indexes in runs(batch, (min(window, context) + most) * sum(q.shape[1:])):
        own = batch.positions[rows, None]
        positions = own - torch.arange(min(window, len(indexes)), device=q.device)
        keys = read_slots(layer.keys, layer, batch, rows, 0, indexes[positions.clamp(min=0)])
        hidden = positions < 0
        if entries:
            every = torch.arange(len(indexes) // entries.ratio, device=q.device)[None]
            numbers = every if chosen is None else chosen[rows]
            found, unseen = read_entries(entries, batch, rows, indexes, numbers)
            keys, hidden = torch.cat([keys, found], 1), torch.cat([hidden, unseen], 1)
        scores = scoring.scale * q[rows].double() @ keys.mT
        sinks = scoring.sinks[:, None].expand(len(scores), -1, 1)
        weights = torch.cat([sinks, scores.masked_fill(hidden[:, None], -math.inf)], 2).softmax(2)
        out[rows] = weights[..., 1:] @ keys
