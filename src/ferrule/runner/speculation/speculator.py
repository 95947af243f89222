"""An executor that adds drafted trees to a step, and keeps the paths that the model takes.

Each token is sampled from the target's logits, with the noise of its position, as if it were
alone. The tree only has those logits ready early, so the output is that of plain decoding.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ferrule.protocol.executor import UNCONSTRAINED, GrammarState, GrammarStates, Masks, Runner
from ferrule.protocol.step import Resize, SequenceOutput, Step, StepOutput
from ferrule.runner.speculation.tree import DraftState, Node, Proposer, Tree
from ferrule.runner.speculation.tree_policy import TreePolicy
from ferrule.utils.errors import FerruleError


class Speculator:
    """It waits for its runners, so the worker keeps it in the Background."""

    def __init__(
        self, target: Runner, proposer: Proposer, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.plan, self.description = target.plan, target.description
        self.target, self.proposer = target, proposer
        self._policy = TreePolicy(proposer, self.plan, clock)
        self._clock = clock
        self._states: dict[int, DraftState] = {}
        self._step = Step([], [])
        self._trees: dict[int, Tree] = {}  # by index in Step.scheduled
        self._prefilling: list[DraftState] = []
        self._began = self._forward_s = 0.0

    def forward(self, step: Step) -> None:
        self._began = self._clock()
        for new in step.new_sequences:
            self._states[new.req_index] = DraftState(
                new, new.req_index // self.plan.max_running_requests * self.plan.pages
            )
            self.proposer.admit(self._states[new.req_index])
        self._trees, self._prefilling = {}, []
        for index, seq in enumerate(step.scheduled):
            state = self._states[seq.req_index]
            if seq.pages:
                cached = state.computed // self.plan.kv.page_size - len(state.pages)
                self.proposer.recycle([state.first_page + p for p in seq.pages[max(cached, 0) :]])
                state.pages += seq.pages
            if seq.lookahead_slots and not state.ended:
                self._trees[index] = Tree(state, seq.lookahead_slots)
            elif seq.rows > 1 or not seq.sample:
                self._prefilling.append(state)
        decoders = len(step.scheduled) - len(self._prefilling)
        self._policy.grow(list(self._trees.values()), decoders, bool(self._prefilling))
        self._step = Step(step.new_sequences, list(step.scheduled))
        for index, tree in self._trees.items():
            if tree.nodes:
                self._step.scheduled[index] = replace(step.scheduled[index], tree=tree.lay_out())
        began = self._clock()
        self.target.forward(self._step)
        self._forward_s = self._clock() - began

    def sample(
        self, masks: Masks, grammar_states: GrammarStates = UNCONSTRAINED
    ) -> Callable[[], StepOutput]:
        began, scheduled = self._clock(), self._step.scheduled
        step_output = self.target.sample(masks)()
        results = step_output.results
        for seq, result in zip(scheduled, results, strict=True):
            _advance(self._states[seq.req_index], seq.rows, result)
            result.drafted = len(seq.tree)
        verify_s = self._forward_s + self._clock() - began
        self._walk(results, grammar_states)
        if self._prefilling:
            states = [state for state in self._prefilling if not state.ended]
            self._policy.prefill_draft(states, sum(seq.rows for seq in scheduled), len(scheduled))
        else:
            nodes = sum(result.drafted for result in results)
            tokens = sum(len(result.tokens) for result in results)
            self._policy.record(len(scheduled), nodes, tokens, verify_s)
        step_output.seconds = self._clock() - self._began
        return lambda: step_output

    def resize(self, change: Resize) -> bool:
        return self.target.resize(change) and self.proposer.resize(change)

    def close(self) -> None:
        self.proposer.close()
        self.target.close()

    def _walk(self, results: list[SequenceOutput], grammar_states: GrammarStates) -> None:
        """Follow each sampled token into its tree, and sample again, until it leaves the tree."""
        nodes = {index: tree.root for index, tree in self._trees.items()}
        copies: dict[int, GrammarState] = {}
        while nodes := self._descend(nodes):
            masks: Masks = {}
            for index in nodes.keys() & grammar_states.keys():
                if index not in copies:
                    copies[index] = grammar_states[index].copy()
                try:
                    copies[index].advance([nodes[index].token])
                    masks[index] = copies[index].mask()
                except FerruleError:  # The worker meets it again at the next step, and says so.
                    del nodes[index]
            numbers = {index: node.number for index, node in nodes.items()}
            for index, more in zip(numbers, self.target.accept(numbers, masks), strict=True):
                _advance(self._trees[index].state, 1, more)
                results[index].tokens += more.tokens
                results[index].scores += more.scores
                results[index].fault = more.fault

    def _descend(self, nodes: dict[int, Node]) -> dict[int, Node]:
        """The verified children that hold the newest tokens."""
        children = {}
        for index, node in nodes.items():
            state = self._trees[index].state
            if node.expanded and not state.ended:
                self._policy.acceptance.record(node, state.tokens[-1])
                if (child := node.child(state.tokens[-1])) and child.verified:
                    children[index] = child
        return children


def _advance(state: DraftState, rows: int, result: SequenceOutput) -> None:
    state.computed += rows
    state.tokens += result.tokens
    stops = not state.request.stop_token_ids.isdisjoint(result.tokens)
    state.ended |= stops or result.fault is not None
