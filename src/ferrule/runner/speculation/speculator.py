"""An executor that adds drafted trees to a step, and keeps the paths that the model takes.

Each token is sampled from the target's logits, with the noise of its position, as if it were
alone. The tree only has those logits ready early, so the output is that of plain decoding.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ferrule.protocol.executor import UNCONSTRAINED, Constraint, Constraints, Masks, Runner
from ferrule.protocol.step import Outcome, Resize, Result, Step
from ferrule.runner.speculation.tree import Drafter, Node, Seat, Tree
from ferrule.runner.speculation.tree_policy import Grower
from ferrule.utils.errors import FerruleError


class Speculator:
    """It waits for its runners, so the worker keeps it in the Background."""

    def __init__(
        self, target: Runner, drafter: Drafter, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.plan, self.description = target.plan, target.description
        self.target, self.drafter = target, drafter
        self._grower = Grower(drafter, self.plan, clock)
        self._clock = clock
        self._seats: dict[int, Seat] = {}
        self._step = Step([], [])
        self._trees: dict[int, Tree] = {}  # by the index of the run
        self._prefilling: list[Seat] = []
        self._began = self._forward_s = 0.0

    def forward(self, step: Step) -> None:
        self._began = self._clock()
        for admit in step.admits:
            self._seats[admit.seat] = Seat(admit, admit.seat // self.plan.seats * self.plan.pages)
            self.drafter.admit(self._seats[admit.seat])
        self._trees, self._prefilling = {}, []
        for index, run in enumerate(step.runs):
            seat = self._seats[run.seat]
            if run.pages:
                cached = seat.computed // self.plan.kv.page_size - len(seat.pages)
                self.drafter.recycle([seat.first_page + p for p in run.pages[max(cached, 0) :]])
                seat.pages += run.pages
            if run.spare and not seat.ended:
                self._trees[index] = Tree(seat, run.spare)
            elif run.rows > 1 or not run.sample:
                self._prefilling.append(seat)
        decoders = len(step.runs) - len(self._prefilling)
        self._grower.grow(list(self._trees.values()), decoders, bool(self._prefilling))
        self._step = Step(step.admits, list(step.runs))
        for index, tree in self._trees.items():
            if tree.nodes:
                self._step.runs[index] = replace(step.runs[index], tree=tree.lay_out())
        began = self._clock()
        self.target.forward(self._step)
        self._forward_s = self._clock() - began

    def sample(
        self, masks: Masks, constraints: Constraints = UNCONSTRAINED
    ) -> Callable[[], Outcome]:
        began, runs = self._clock(), self._step.runs
        outcome = self.target.sample(masks)()
        results = outcome.results
        for run, result in zip(runs, results, strict=True):
            _take(self._seats[run.seat], run.rows, result)
            result.drafted = len(run.tree)
        verify_s = self._forward_s + self._clock() - began
        self._walk(results, constraints)
        if self._prefilling:
            seats = [seat for seat in self._prefilling if not seat.ended]
            self._grower.follow_prompts(seats, sum(run.rows for run in runs), len(runs))
        else:
            nodes = sum(result.drafted for result in results)
            tokens = sum(len(result.tokens) for result in results)
            self._grower.record(len(runs), nodes, tokens, verify_s)
        outcome.seconds = self._clock() - self._began
        return lambda: outcome

    def resize(self, change: Resize) -> bool:
        return self.target.resize(change) and self.drafter.resize(change)

    def close(self) -> None:
        self.drafter.close()
        self.target.close()

    def _walk(self, results: list[Result], constraints: Constraints) -> None:
        """Follow each sampled token into its tree, and sample again, until it leaves the tree."""
        places = {index: tree.root for index, tree in self._trees.items()}
        copies: dict[int, Constraint] = {}
        while places := self._descend(places):
            masks: Masks = {}
            for index in places.keys() & constraints.keys():
                if index not in copies:
                    copies[index] = constraints[index].copy()
                try:
                    copies[index].advance([places[index].token])
                    masks[index] = copies[index].mask()
                except FerruleError:  # The worker meets it again at the next step, and says so.
                    del places[index]
            numbers = {index: node.number for index, node in places.items()}
            for index, more in zip(numbers, self.target.follow(numbers, masks), strict=True):
                _take(self._trees[index].seat, 1, more)
                results[index].tokens += more.tokens
                results[index].scores += more.scores
                results[index].fault = more.fault

    def _descend(self, places: dict[int, Node]) -> dict[int, Node]:
        """The verified children that hold the newest tokens."""
        children = {}
        for index, node in places.items():
            seat = self._trees[index].seat
            if node.expanded and not seat.ended:
                self._grower.acceptance.record(node, seat.tokens[-1])
                if (child := node.child(seat.tokens[-1])) and child.verified:
                    children[index] = child
        return children


def _take(seat: Seat, rows: int, result: Result) -> None:
    seat.computed += rows
    seat.tokens += result.tokens
    stops = not seat.request.stop_token_ids.isdisjoint(result.tokens)
    seat.ended |= stops or result.fault is not None
