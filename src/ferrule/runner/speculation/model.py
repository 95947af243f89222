"""The drafter that runs a model: EAGLE, EAGLE-3, DeepSeek's MTP layer or a small model alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.protocol.executor import Runner
from ferrule.protocol.noise import gumbel_noise
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Request
from ferrule.protocol.step import NewSequence, Resize, ScheduledSequence, Step
from ferrule.runner.speculation.tree import DraftState, DraftTokens, Tree

# When a request samples, its noise can lift a token from this far down the draft's ranking.
SAMPLED_CANDIDATES = 32


@dataclass
class _Place:
    """How far the draft has come with a seat."""

    computed: int = 0
    tokens_sent: int = 0
    pages_sent: int = 0


class ModelProposer:
    """Its KV has the target's page numbers, so the radix cache serves both."""

    def __init__(self, runner: Runner, token_ids: Sequence[int], plan: Plan) -> None:
        """`token_ids` has the token of each column of the draft's logits."""
        assert plan.speculation
        self.runner = runner
        self._token_ids = token_ids
        self._top_k = plan.speculation.top_k
        self._page_size = plan.kv.page_size
        self._last_token = runner.plan.vocab.config_size - 1
        self._sampled = min(plan.vocab.tokenizer_size, self._last_token + 1)
        self._filled = bytearray(plan.pages * plan.mesh.groups)  # a page has all of its draft KV
        self._places: dict[int, _Place] = {}

    def admit(self, seq_state: DraftState) -> None:
        self._places[seq_state.number] = _Place()

    def recycle(self, pages: list[int]) -> None:
        for page in pages:
            self._filled[page] = False

    def backlog(self, seq_state: DraftState) -> int:
        place, size = self._places[seq_state.number], self._page_size
        while (
            not place.tokens_sent
            and place.computed + size <= seq_state.computed
            and self._filled[seq_state.first_page + seq_state.pages[place.computed // size]]
        ):
            place.computed += size
        return seq_state.computed - place.computed

    def catch_up(self, seq_states: list[DraftState], rows: int) -> None:
        step = Step([], [])
        for seq_state in seq_states:
            if share := min(rows, self.backlog(seq_state)):
                self._advance(step, seq_state, share)
                rows -= share
        if step.scheduled:
            self.runner.forward(step)
            self.runner.top_logits(1)

    def propose(self, trees: list[Tree]) -> list[DraftTokens]:
        step = Step([], [])
        for tree in trees:
            if tree.frontier == [tree.root]:
                self._advance(step, tree.seq_state, self.backlog(tree.seq_state) + 1).sample = True
                continue
            for number, node in enumerate(tree.frontier, tree.expanded - len(tree.frontier)):
                node.number = number
            nodes = [(node.token, node.parent.number) for node in tree.frontier if node.parent]
            step.scheduled.append(ScheduledSequence(tree.seq_state.number, 0, 0, tree=nodes))
        self.runner.forward(step)
        random = any(_temperature(tree.seq_state) for tree in trees)
        rows = zip(
            *self.runner.top_logits(SAMPLED_CANDIDATES if random else self._top_k), strict=True
        )
        return [
            self._best(tree.seq_state, len(tree.seq_state.tokens) + node.depth, *next(rows))
            for tree in trees
            for node in tree.frontier
        ]

    def resize(self, change: Resize) -> bool:
        return self.runner.resize(change)

    def close(self) -> None:
        self.runner.close()

    def _advance(self, step: Step, seq_state: DraftState, rows: int) -> ScheduledSequence:
        place, size = self._places[seq_state.number], self._page_size
        # Models with one tokenizer may pad their embeddings to different sizes.
        tokens = [min(token, self._last_token) for token in seq_state.tokens[place.tokens_sent :]]
        seq = ScheduledSequence(seq_state.number, 0, rows, seq_state.pages[place.pages_sent :])
        if place.tokens_sent:
            seq.tokens = tokens
        else:
            step.new_sequences.append(
                NewSequence(seq_state.number, Request(tokens, 1), 0, [], place.computed)
            )
        for page in seq_state.pages[place.computed // size : (place.computed + rows) // size]:
            self._filled[seq_state.first_page + page] = True
        place.computed += rows
        place.tokens_sent, place.pages_sent = len(seq_state.tokens), len(seq_state.pages)
        step.scheduled.append(seq)
        return seq

    def _best(
        self, seq_state: DraftState, at: int, columns: list[int], logprobs: list[float]
    ) -> DraftTokens:
        """The draft draws with the very noise that the target will use, so the two agree more."""
        tokens = [self._token_ids[column] for column in columns]
        chances = [math.exp(logprob) for logprob in logprobs]
        if temperature := _temperature(seq_state):
            scores = np.divide(logprobs, temperature) + gumbel_noise(seq_state.key, at, tokens)
            weights = np.exp((scores - scores.max()) * min(temperature, 1))
            chances = (weights * (sum(chances) / weights.sum())).tolist()
        ranked = sorted(zip(tokens, chances, strict=True), key=lambda draft_token: -draft_token[1])
        return [draft_token for draft_token in ranked if draft_token[0] < self._sampled][
            : self._top_k
        ]


def _temperature(seq_state: DraftState) -> float:
    sampling = seq_state.request.sampling
    return 0 if sampling.top_k == 1 else sampling.temperature
