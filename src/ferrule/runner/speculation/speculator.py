"""Adds drafted trees to a step, and accepts the paths that the target takes through them.

Each token is sampled from the target's logits, with the noise of its position, as if it were
alone. The tree only has those logits ready early, so the output is that of plain decoding.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ferrule.protocol.executor import Backend, GrammarStates, Masks
from ferrule.protocol.step import SequenceOutput, Step, StepOutput
from ferrule.runner.speculation.tree import DraftState, Node, Proposer, Tree
from ferrule.runner.speculation.tree_policy import TreePolicy


class Speculator:
    def __init__(
        self, target: Backend, proposer: Proposer, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.plan = target.plan
        self.target, self.proposer = target, proposer
        self._policy = TreePolicy(proposer, self.plan, clock)
        self._clock = clock
        self._states: dict[int, DraftState] = {}
        self._step = Step([], [])
        self._trees: dict[int, Tree] = {}  # by index in Step.scheduled
        self._prefilling: list[DraftState] = []
        self._began = 0.0

    def draft(self, step: Step) -> Step:
        """The step with its trees, for the target to run and sample before `accept`."""
        self._began = self._clock()
        for new in step.new_sequences:
            group = new.req_index // self.plan.max_running_requests
            self._states[new.req_index] = DraftState(new, group * self.plan.pages)
            self.proposer.admit(self._states[new.req_index])
        self._trees, self._prefilling = {}, []
        for index, seq in enumerate(step.scheduled):
            state = self._states[seq.req_index]
            if pages := seq.pages[:: len(self.plan.caches)]:  # the first cache group's
                cached = state.computed // self.plan.kv.page_size - len(state.pages)
                self.proposer.recycle([state.first_page + p for p in pages[max(cached, 0) :]])
                state.pages += pages
            if seq.lookahead_slots and not state.ended:
                self._trees[index] = Tree(state, seq.lookahead_slots)
            elif seq.rows > 1 or not seq.sample:
                self._prefilling.append(state)
        decoders = len(step.scheduled) - len(self._prefilling)
        self._policy.grow(list(self._trees.values()), decoders, bool(self._prefilling))
        self._step = replace(step, scheduled=list(step.scheduled))
        for index, tree in self._trees.items():
            if tree.nodes:
                self._step.scheduled[index] = replace(step.scheduled[index], tree=tree.lay_out())
        return self._step

    def accept(
        self, step_output: StepOutput, grammar_states: GrammarStates, verify_s: float
    ) -> None:
        """Adds the accepted tokens to the target's output, which took it `verify_s`."""
        scheduled = self._step.scheduled
        results = step_output.results
        for seq, result in zip(scheduled, results, strict=True):
            _advance(self._states[seq.req_index], seq.rows, result)
            result.drafted = len(seq.tree)
        self._walk(results, grammar_states)
        if self._prefilling:
            states = [state for state in self._prefilling if not state.ended]
            self._policy.prefill_draft(states, sum(seq.rows for seq in scheduled), len(scheduled))
        else:
            nodes = sum(result.drafted for result in results)
            tokens = sum(len(result.tokens) for result in results)
            self._policy.record(len(scheduled), nodes, tokens, verify_s)
        step_output.seconds = self._clock() - self._began

    def _walk(self, results: list[SequenceOutput], grammar_states: GrammarStates) -> None:
        """Follow each sampled token into its tree, and sample again, until it leaves the tree."""
        nodes = {index: tree.root for index, tree in self._trees.items() if tree.root.expanded}
        while nodes := self._descend(nodes):
            masks: Masks = {}
            for index in nodes.keys() & grammar_states.keys():
                mask = grammar_states[index].mask_after(results[index].tokens)
                if mask is None:
                    del nodes[index]
                else:
                    masks[index] = mask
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
