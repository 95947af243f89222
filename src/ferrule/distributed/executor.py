"""A runner made of all the ranks. It gives each group its part of a step, and joins the answers."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ferrule.distributed.followers import Followers
from ferrule.distributed.messages import (
    Answer,
    Follow,
    Forward,
    Guess,
    Order,
    Read,
    Refit,
    Sample,
    Write,
)
from ferrule.distributed.rank_worker import Member, image_of
from ferrule.protocol.executor import UNCONSTRAINED, Constraints, Image, Masks
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Outcome, Resize, Result, Step

T = TypeVar("T")
Place = tuple[int, int]
"""A run's group, and its index in that group's part."""


def split_step(step: Step, plan: Plan) -> tuple[list[Step], list[Place]]:
    if plan.mesh.groups == 1:
        return [step], [(0, index) for index in range(len(step.runs))]
    parts, places = [Step([], []) for _ in range(plan.mesh.groups)], []
    for admit in step.admits:
        group, seat = divmod(admit.seat, plan.seats)
        parts[group].admits.append(replace(admit, seat=seat))
    for run in step.runs:
        group, seat = divmod(run.seat, plan.seats)
        places.append((group, len(parts[group].runs)))
        parts[group].runs.append(replace(run, seat=seat))
    return parts, places


class Team:
    def __init__(self, model: int, member: Member, followers: Followers) -> None:
        self._model, self._member, self._followers = model, member, followers
        self._own = own = member.runners[model]
        self.plan, self.enter_thread = own.plan, own.enter_thread
        mesh = self.plan.mesh
        self.description = f"{mesh.ranks} ranks, each {own.description}"
        self._counts_traffic = mesh.expert_sets > 1 or mesh.groups > 1
        self.waits = own.waits or self._counts_traffic
        self._step = Step([], [])
        self._places: list[Place] = []
        self._began = 0.0

    def forward(self, step: Step) -> None:
        self._began, self._step = time.perf_counter(), step
        parts, self._places = split_step(step, self.plan)
        rows = [sum(run.rows + len(run.tree) for run in part.runs) for part in parts]
        if max(rows) > self.plan.step_rows:
            raise ValueError("the step has more rows than the plan")
        self._give({group: Forward(self._model, part, rows) for group, part in enumerate(parts)})

    def sample(
        self, masks: Masks, constraints: Constraints = UNCONSTRAINED
    ) -> Callable[[], Outcome]:
        places, shares = self._places, self._share(_as_bytes(masks))
        pending = self._give({group: Sample(self._model, own) for group, own in shares.items()})

        def outcome() -> Outcome:
            answers = pending()
            alone = self.plan.mesh.groups == 1
            return Outcome(
                [answers[group].results[index] for group, index in places],
                answers[0].seconds if alone else time.perf_counter() - self._began,
                self._member.exchanger.traffic() if self._counts_traffic else None,
            )

        return outcome

    def follow(self, nodes: Mapping[int, int], masks: Masks) -> list[Result]:
        bits, shares = self._share(_as_bytes(masks)), self._share(nodes)
        orders = {g: Follow(self._model, bits[g], own) for g, own in shares.items() if own}
        results = {group: iter(answer.results) for group, answer in self._give(orders)().items()}
        return [next(results[self._places[index][0]]) for index in nodes]

    def guess(self, top: int) -> tuple[list[list[int]], list[list[float]]]:
        answers = self._give({group: Guess(self._model, top) for group, _ in self._places})()
        rows = {group: zip(a.columns, a.logprobs, strict=True) for group, a in answers.items()}
        runs = zip(self._step.runs, self._places, strict=True)
        merged = [row for run, (group, _) in runs for row in islice(rows[group], run.logit_rows)]
        return [columns for columns, _ in merged], [logprobs for _, logprobs in merged]

    def idle(self) -> None:
        self.forward(Step([], []))

    def read_pages(self, pages: list[tuple[int, Image]]) -> None:
        heads, size = self._member.kv_heads, self.plan.mesh.group_size
        # Where ranks hold the same KV heads, the first of them serves.
        shares = [
            (r, own) for r, own in self._by_rank(pages) if heads.index(heads[r % size]) == r % size
        ]
        for rank, own in shares:
            if rank:
                self._followers.send([rank], Read(self._model, [page for page, _ in own]))
        for rank, own in shares:
            if not rank:
                self._own.read_pages(own)
                continue
            for (_, image), data in zip(own, self._followers.receive(rank).images, strict=True):
                image.kv[:], image.states[:] = image_of(self.plan, *data)

    def write_pages(self, pages: list[tuple[int, Image]]) -> None:
        for rank, own in self._by_rank(pages):
            if not rank:
                self._own.write_pages(own)
                continue
            images = [
                (page, bytearray(kv.data), bytearray(states.data)) for page, (kv, states) in own
            ]
            self._followers.send([rank], Write(self._model, images))

    def read_states(self, pages: list[int]) -> NDArray[np.uint16]:
        return self._own.read_states(pages)

    def resize(self, change: Resize) -> bool:
        ranks = self.plan.mesh.group(change.group * self.plan.mesh.group_size)
        self._followers.send(filter(None, ranks), Refit(self._model, change))
        answers = [
            self._followers.receive(r).enough if r else self._own.resize(change) for r in ranks
        ]
        return all(answers)

    def close(self) -> None:
        self._own.close()
        if self._model == 0:
            self._followers.close()
            self._member.exchanger.transport.close()

    def _by_rank(
        self, pages: list[tuple[int, Image]]
    ) -> Iterator[tuple[int, list[tuple[int, Image]]]]:
        """Each rank's heads of its group's pages, under the numbers that they have there."""
        count = self.plan.pages
        for group in {page // count for page, _ in pages}:
            own = [(page % count, image) for page, image in pages if page // count == group]
            for rank, heads in enumerate(self._member.kv_heads, group * self.plan.mesh.group_size):
                yield rank, [(page, Image(kv[:, heads], states)) for page, (kv, states) in own]

    def _share(self, by_run: Mapping[int, T]) -> dict[int, dict[int, T]]:
        """For each group that has runs: the entries of those, by their index there."""
        shares: dict[int, dict[int, T]] = {group: {} for group, _ in self._places}
        for index, value in by_run.items():
            group, own = self._places[index]
            shares[group][own] = value
        return shares

    def _give(self, orders: Mapping[int, Order]) -> Callable[[], dict[int, Answer]]:
        size, followers = self.plan.mesh.group_size, self._followers
        for group, order in orders.items():
            followers.send(range(group * size or 1, (group + 1) * size), order)
        own = self._member.obey(orders[0]) if 0 in orders else None
        return lambda: {g: own() if own and not g else followers.receive(g * size) for g in orders}


def _as_bytes(masks: Masks) -> dict[int, bytes]:
    return {index: mask.tobytes() for index, mask in masks.items()}
