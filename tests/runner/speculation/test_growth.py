"""The engine's own choice of tree, on a pretend machine whose clock counts the work done."""

import random

import pytest
from msgspec.structs import replace

from ferrule.protocol.plan import Speculation
from ferrule.protocol.request import Request
from ferrule.protocol.step import NewSequence, ScheduledSequence, SequenceOutput, Step, StepOutput
from ferrule.runner.speculation.speculator import Speculator
from tests.simulation.rig import make_plan

SHAPE = Speculation(depth=8, top_k=4, nodes=15, fixed=False, rows=31, knee=8)


class Machine:
    """Both the target and its proposer. The right token at position p is p."""

    def __init__(self, free_rows, draft_share, right):
        self.plan = replace(
            make_plan(max_running_requests=32, max_prefill_tokens=512), speculation=SHAPE
        )
        self.free_rows, self.draft_share, self.right = free_rows, draft_share, right
        self.seconds, self.lengths, self.drafted = 0.0, {}, {}
        self.rng = random.Random(0)

    def cost(self, rows):
        return max(1, rows / self.free_rows)

    def forward(self, step):
        self.scheduled = step.scheduled
        work = self.cost(sum(seq.rows + len(seq.tree) for seq in step.scheduled))
        self.seconds += work * self.rng.uniform(0.95, 1.05)

    def sample(self, masks):
        return lambda: StepOutput(self.accept(range(len(self.scheduled)), masks), 0)

    def accept(self, nodes, masks):
        req_indices = [self.scheduled[index].req_index for index in nodes]
        self.lengths |= {i: self.lengths.get(i, 0) + 1 for i in req_indices}
        return [SequenceOutput([self.lengths[i]]) for i in req_indices]

    def admit(self, state):
        self.drafted[state.req_index] = 0

    def backlog(self, state):
        return state.computed - self.drafted[state.req_index]

    def catch_up(self, states, rows):
        self.seconds += self.draft_share * self.cost(rows)
        for state in states:
            share = min(rows, self.backlog(state))
            self.drafted[state.req_index] += share
            rows -= share

    def propose(self, trees):
        """It is always fairly sure, whether or not it has reason to be."""
        nodes = [(tree.state, node) for tree in trees for node in tree.frontier]
        rows = len(nodes) + sum(self.backlog(state) for state, node in nodes if not node.depth)
        self.seconds += self.draft_share * self.cost(rows)
        self.drafted |= {
            state.req_index: state.computed + 1 for state, node in nodes if not node.depth
        }
        tokens = [len(state.tokens) + node.depth for state, node in nodes]
        return [[(t if self.rng.random() < self.right else -1, 0.7), (-2, 0.2)] for t in tokens]


def start(machine, streams):
    """Gives a function that runs so many steps, and says how much faster than plain they were."""
    speculator = Speculator(machine, machine, lambda: machine.seconds)

    def run(step):
        step = speculator.draft(step)
        began = machine.seconds
        machine.forward(step)
        output = machine.sample({})()
        speculator.accept(output, {}, machine.seconds - began)
        return sum(len(result.tokens) for result in output.results)

    new_sequences = [NewSequence(i, Request([0], 10**6), 0, [], 0) for i in range(streams)]
    scheduled = [ScheduledSequence(i, i, 1, sample=True) for i in range(streams)]
    run(Step(new_sequences, scheduled))
    slots = min(SHAPE.slots, SHAPE.rows // streams)
    step = Step([], [replace(seq, lookahead_slots=slots) for seq in scheduled])

    def speedup(steps):
        began = machine.seconds
        tokens = sum(run(step) for _ in range(steps))
        return tokens / streams * machine.cost(streams) / (machine.seconds - began)

    return speedup


@pytest.mark.parametrize("free_rows", [1, 3, 6, 100])
@pytest.mark.parametrize("draft_share", [0.01, 0.1, 1.0])
@pytest.mark.parametrize("right", [0, 0.5, 0.8, 1])
@pytest.mark.parametrize("streams", [1, 8])
def test_it_is_never_slower_and_comes_near_the_best_chain(free_rows, draft_share, right, streams):
    machine = Machine(free_rows, draft_share, right)
    speedup = start(machine, streams)
    speedup(200)

    def chain(depth):
        tokens = sum(right**level for level in range(depth + 1))
        drafting = machine.cost(streams * tokens) + (depth - 1) * machine.cost(streams)
        seconds = machine.cost(streams * (depth + 1)) + draft_share * drafting
        return tokens * machine.cost(streams) / seconds

    best = max(map(chain, range(1, 1 + min(SHAPE.depth, SHAPE.rows // streams))))
    assert speedup(500) > max(0.95, 0.85 * best)


def test_a_paused_proposer_returns_when_it_becomes_useful():
    machine = Machine(free_rows=6, draft_share=0.05, right=0)
    speedup = start(machine, streams=1)
    assert speedup(300) < 1.01

    machine.right = 0.9
    speedup(400)

    assert speedup(200) > 2.5
