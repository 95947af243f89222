"""The proposer that runs a model: EAGLE, EAGLE-3, DeepSeek's MTP layer or a small model alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.protocol.executor import Backend
from ferrule.protocol.noise import gumbel_noise
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Request, as_tokens
from ferrule.protocol.step import NewSequence, ScheduledSequence, Step
from ferrule.runner.speculation.tree import DraftState, DraftTokens, Tree

# When a request samples, its noise can lift a token from this far down the draft's ranking.
SAMPLED_CANDIDATES = 32


@dataclass
class _Progress:
    """How much of a sequence the draft model has been sent, and has computed."""

    computed: int = 0
    tokens_sent: int = 0
    pages_sent: int = 0


class ModelProposer:
    """Its KV has the page numbers of the target's first cache group, so both share prefixes."""

    def __init__(self, backend: Backend, token_ids: Sequence[int], plan: Plan) -> None:
        """`token_ids` has the token of each column of the draft's logits."""
        assert plan.speculation
        self.backend = backend
        self._token_ids = token_ids
        self._top_k = plan.speculation.top_k
        self._page_size = plan.kv.page_size
        self._last_token = backend.plan.vocab.config_size - 1
        self._sampled = min(plan.vocab.tokenizer_size, self._last_token + 1)
        self.filled = bytearray(plan.pages * plan.mesh.groups)  # a page has all of its draft KV
        self._progress: dict[int, _Progress] = {}

    def admit(self, state: DraftState) -> None:
        self._progress[state.req_index] = _Progress()

    def recycle(self, pages: list[int]) -> None:
        for page in pages:
            self.filled[page] = False

    def backlog(self, state: DraftState) -> int:
        progress, size = self._progress[state.req_index], self._page_size
        while (
            not progress.tokens_sent
            and progress.computed + size <= state.computed
            and self.filled[state.first_page + state.pages[progress.computed // size]]
        ):
            progress.computed += size
        return state.computed - progress.computed

    def catch_up(self, states: list[DraftState], rows: int) -> None:
        step = Step([], [])
        for state in states:
            if share := min(rows, self.backlog(state)):
                self._advance(step, state, share)
                rows -= share
        if step.scheduled:
            self.backend.forward(step)
            self.backend.top_logits(1)

    def propose(self, trees: list[Tree]) -> list[DraftTokens]:
        step = Step([], [])
        for tree in trees:
            if tree.frontier == [tree.root]:
                self._advance(step, tree.state, self.backlog(tree.state) + 1).sample = True
                continue
            for number, node in enumerate(tree.frontier, tree.expanded - len(tree.frontier)):
                node.number = number
            nodes = [(node.token, node.parent.number) for node in tree.frontier if node.parent]
            step.scheduled.append(ScheduledSequence(tree.state.req_index, 0, 0, tree=nodes))
        self.backend.forward(step)
        random = any(_temperature(tree.state) for tree in trees)
        top = SAMPLED_CANDIDATES if random else self._top_k
        rows = zip(*self.backend.top_logits(top), strict=True)
        return [
            self._best(tree.state, len(tree.state.tokens) + node.depth, *next(rows))
            for tree in trees
            for node in tree.frontier
        ]

    def _advance(self, step: Step, state: DraftState, rows: int) -> ScheduledSequence:
        progress, size = self._progress[state.req_index], self._page_size
        # Models with one tokenizer may pad their embeddings to different sizes.
        tokens = [min(token, self._last_token) for token in state.tokens[progress.tokens_sent :]]
        seq = ScheduledSequence(state.req_index, 0, rows, state.pages[progress.pages_sent :])
        if progress.tokens_sent:
            seq.tokens = tokens
        else:
            request = Request(as_tokens(tokens), 1)
            new = NewSequence(state.req_index, request, 0, [], progress.computed)
            step.new_sequences.append(new)
        for page in state.pages[progress.computed // size : (progress.computed + rows) // size]:
            self.filled[state.first_page + page] = True
        progress.computed += rows
        progress.tokens_sent, progress.pages_sent = len(state.tokens), len(state.pages)
        step.scheduled.append(seq)
        return seq

    def _best(
        self, state: DraftState, position: int, columns: list[int], logprobs: list[float]
    ) -> DraftTokens:
        """The draft samples with the noise that the target will use, so they agree more often."""
        tokens = [self._token_ids[column] for column in columns]
        chances = [math.exp(logprob) for logprob in logprobs]
        if temperature := _temperature(state):
            scores = np.divide(logprobs, temperature) + gumbel_noise(state.key, position, tokens)
            weights = np.exp((scores - scores.max()) * min(temperature, 1))
            chances = (weights * (sum(chances) / weights.sum())).tolist()
        ranked = sorted(zip(tokens, chances, strict=True), key=lambda pair: -pair[1])
        return [pair for pair in ranked if pair[0] < self._sampled][: self._top_k]


def _temperature(state: DraftState) -> float:
    sampling = state.request.sampling
    return 0 if sampling.top_k == 1 else sampling.temperature
