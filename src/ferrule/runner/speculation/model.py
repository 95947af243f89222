"""The drafter that runs a model: EAGLE, EAGLE-3, DeepSeek's MTP layer or a small model alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.protocol.executor import Runner
from ferrule.protocol.noise import gumbel_noise
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Request
from ferrule.protocol.step import Admit, Resize, Run, Step
from ferrule.runner.speculation.tree import Guesses, Seat, Tree

# When a request samples, its noise can lift a token from this far down the draft's ranking.
SAMPLED_CANDIDATES = 32


@dataclass
class _Place:
    """How far the draft has come with a seat."""

    computed: int = 0
    tokens_sent: int = 0
    pages_sent: int = 0


class ModelDrafter:
    """Its KV has the target's page numbers, so the radix cache serves both."""

    def __init__(self, runner: Runner, token_ids: Sequence[int], plan: Plan) -> None:
        """`token_ids` has the token of each column of the draft's logits."""
        assert plan.speculation
        self.runner = runner
        self._token_ids = token_ids
        self._breadth = plan.speculation.breadth
        self._page_size = plan.kv.page_size
        self._last_token = runner.plan.vocab.config_size - 1
        self._sampled = min(plan.vocab.tokenizer_size, self._last_token + 1)
        self._filled = bytearray(plan.pages * plan.mesh.groups)  # a page has all of its draft KV
        self._places: dict[int, _Place] = {}

    def admit(self, seat: Seat) -> None:
        self._places[seat.number] = _Place()

    def recycle(self, pages: list[int]) -> None:
        for page in pages:
            self._filled[page] = False

    def backlog(self, seat: Seat) -> int:
        place, size = self._places[seat.number], self._page_size
        while (
            not place.tokens_sent
            and place.computed + size <= seat.computed
            and self._filled[seat.first_page + seat.pages[place.computed // size]]
        ):
            place.computed += size
        return seat.computed - place.computed

    def catch_up(self, seats: list[Seat], rows: int) -> None:
        step = Step([], [])
        for seat in seats:
            if share := min(rows, self.backlog(seat)):
                self._advance(step, seat, share)
                rows -= share
        if step.runs:
            self.runner.forward(step)
            self.runner.guess(1)

    def guess(self, trees: list[Tree]) -> list[Guesses]:
        step = Step([], [])
        for tree in trees:
            if tree.frontier == [tree.root]:
                self._advance(step, tree.seat, self.backlog(tree.seat) + 1).sample = True
                continue
            for number, node in enumerate(tree.frontier, tree.expanded - len(tree.frontier)):
                node.number = number
            nodes = [(node.token, node.parent.number) for node in tree.frontier if node.parent]
            step.runs.append(Run(tree.seat.number, 0, 0, tree=nodes))
        self.runner.forward(step)
        random = any(_temperature(tree.seat) for tree in trees)
        rows = zip(*self.runner.guess(SAMPLED_CANDIDATES if random else self._breadth), strict=True)
        return [
            self._best(tree.seat, len(tree.seat.tokens) + node.depth, *next(rows))
            for tree in trees
            for node in tree.frontier
        ]

    def resize(self, change: Resize) -> bool:
        return self.runner.resize(change)

    def close(self) -> None:
        self.runner.close()

    def _advance(self, step: Step, seat: Seat, rows: int) -> Run:
        place, size = self._places[seat.number], self._page_size
        # Models with one tokenizer may pad their embeddings to different sizes.
        tokens = [min(token, self._last_token) for token in seat.tokens[place.tokens_sent :]]
        run = Run(seat.number, 0, rows, seat.pages[place.pages_sent :])
        if place.tokens_sent:
            run.tokens = tokens
        else:
            step.admits.append(Admit(seat.number, Request(tokens, 1), 0, [], place.computed))
        for page in seat.pages[place.computed // size : (place.computed + rows) // size]:
            self._filled[seat.first_page + page] = True
        place.computed += rows
        place.tokens_sent, place.pages_sent = len(seat.tokens), len(seat.pages)
        step.runs.append(run)
        return run

    def _best(self, seat: Seat, at: int, columns: list[int], logprobs: list[float]) -> Guesses:
        """The draft draws with the very noise that the target will use, so the two agree more."""
        tokens = [self._token_ids[column] for column in columns]
        chances = [math.exp(logprob) for logprob in logprobs]
        if temperature := _temperature(seat):
            scores = np.divide(logprobs, temperature) + gumbel_noise(seat.key, at, tokens)
            weights = np.exp((scores - scores.max()) * min(temperature, 1))
            chances = (weights * (sum(chances) / weights.sum())).tolist()
        ranked = sorted(zip(tokens, chances, strict=True), key=lambda guess: -guess[1])
        return [guess for guess in ranked if guess[0] < self._sampled][: self._breadth]


def _temperature(seat: Seat) -> float:
    sampling = seat.request.sampling
    return 0 if sampling.top_k == 1 else sampling.temperature
