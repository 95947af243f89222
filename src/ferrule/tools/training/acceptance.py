"""Measures a draft on held-out answers: how often its first choice is the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ferrule.tools.training.batches import TrainBatch
from ferrule.tools.training.network import Network

DEPTH = 3
CHUNK_ROWS = 256


@dataclass(frozen=True)
class TrainAcceptance:
    loss: float  # the cross-entropy of the target's choice, where the token map has it
    rates: list[float]  # at each depth, of the chains that were right so far

    def __str__(self) -> str:
        first, *deeper = (f"{rate:.1%}" for rate in self.rates)
        return f"loss {self.loss:.3f}, acceptance {first} at depth 1, then {' and '.join(deeper)}"


class HeldOut:
    """The text must be greedy, so that an accepted draft token is also the next row's token."""

    def __init__(self, batches: list[TrainBatch], head: Tensor, token_map: Tensor) -> None:
        self._batches, self._head = batches, head[token_map]
        columns = token_map.new_full([len(head)], -1)
        columns[token_map] = torch.arange(len(token_map)).to(token_map)
        self._choices = [
            columns[torch.cat([(x @ head.T).argmax(1) for x in batch.wanted.split(CHUNK_ROWS)])]
            for batch in batches
        ]

    @torch.no_grad()
    def measure(self, network: Network) -> TrainAcceptance:
        loss, mapped = 0.0, 0
        tried, accepted = [0] * DEPTH, [0] * DEPTH
        for batch, choices in zip(self._batches, self._choices, strict=True):
            alive = torch.ones_like(choices, dtype=torch.bool)
            for depth, states in enumerate(network.unroll(batch, DEPTH)):
                right = torch.zeros_like(alive)
                for rows in alive.nonzero()[:, 0].split(CHUNK_ROWS):
                    logits, wanted = states[rows] @ self._head.T, choices[rows]
                    right[rows] = logits.argmax(1) == wanted
                    if not depth:
                        loss += cross_entropy(
                            logits, wanted, ignore_index=-1, reduction="sum"
                        ).item()
                        mapped += int((wanted >= 0).sum())
                tried[depth] += int(alive.sum())
                accepted[depth] += int(right.sum())
                alive = right.roll(1) & (batch.ranks > depth)
        rates = [hits / max(1, count) for hits, count in zip(accepted, tried, strict=True)]
        return TrainAcceptance(loss / max(1, mapped), rates)
