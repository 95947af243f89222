"""Lays examples end to end as a draft's rows: each pairs a token with the state before it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ferrule.tools.training.shards import Example


@dataclass(frozen=True)
class TrainBatch:
    # A row for each position but the first of each example:
    tokens: Tensor
    before: Tensor  # the target's state at the position before
    positions: Tensor
    # The rows that are scored, which are the last ones of each example:
    scored: Tensor  # their numbers
    wanted: Tensor  # the target's state at their own position
    ranks: Tensor  # how many scored rows of the same example come before
    # For each example:
    lengths: list[int]
    scored_lengths: list[int]


def groups(examples: Iterable[Example], rows: int) -> Iterator[list[Example]]:
    """Each has at least so many scored rows, but for the last."""
    group: list[Example] = []
    for example in examples:
        group.append(example)
        if sum(member.scored for member in group) >= rows:
            yield group
            group = []
    if group:
        yield group


def make_batch(examples: list[Example], place: torch.device) -> TrainBatch:
    states = [torch.from_numpy(e.states().view(np.int16)).view(torch.bfloat16) for e in examples]
    wanted = [own[example.first :] for own, example in zip(states, examples, strict=True)]
    places = [torch.arange(1, len(example.tokens)) for example in examples]
    ranks = torch.cat([own - example.first for own, example in zip(places, examples, strict=True)])
    return TrainBatch(
        tokens=torch.from_numpy(np.concatenate([e.tokens[1:] for e in examples])).long().to(place),
        before=torch.cat([own[:-1] for own in states]).to(place).float(),
        positions=torch.cat(places).to(place),
        scored=(ranks >= 0).nonzero()[:, 0].to(place),
        wanted=torch.cat(wanted).to(place).float(),
        ranks=ranks[ranks >= 0].to(place),
        lengths=[len(example.tokens) - 1 for example in examples],
        scored_lengths=[example.scored for example in examples],
    )
