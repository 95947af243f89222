"""Grows each step's trees level by level, for as long as that is expected to pay.

Time is converted to tokens at the server's recent rate of output. A level of the draft is run,
and a node is verified, when the tokens that it should add exceed the tokens that it costs.
A fixed tree is the case in which time costs nothing.
"""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter

from ferrule.protocol.plan import Plan
from ferrule.runner.speculation.estimates import Acceptance, StepCost
from ferrule.runner.speculation.tree import DraftState, Node, Proposer, Tree

CATCH_UP_ROWS = 128  # a decode step's most draft prefill, so that resuming stalls no stream
FEW_SEQUENCES = 4  # with more, prompts are left until it is clear that drafting will pay
PROBE_SHARE = 0.02  # of the time goes to finding out whether a paused proposer has become useful
PROBE_STEPS = 16
SHORT_PROBE_SHARE = 0.005  # for a proposer with no backlog to pay for, one step is a probe
# Now and then a step's rows are scaled by one of these, to learn what other sizes cost.
EXPLORE_EVERY, EXPLORATIONS = 16, (0, 1.3, 0.7, 1.3, 0.7, 1.3)

_by_chance = attrgetter("chance")


class TreePolicy:
    def __init__(self, proposer: Proposer, plan: Plan, clock: Callable[[], float]) -> None:
        assert plan.speculation
        self.acceptance = Acceptance()
        self._proposer = proposer
        self._shape = plan.speculation
        self._max_batch_tokens = plan.max_batch_tokens
        self._clock = clock
        self._verify_s = StepCost(self._shape.knee, 1.0)
        self._draft_s = StepCost(self._shape.knee, 1e-3)
        self._tokens = self._plain_tokens = 1.0  # lately given, and what plain steps would have
        self._drafting_s = 0.0  # in this step
        self._credit_s, self._probe_share = 0.0, PROBE_SHARE
        self._probing = False
        self._steps = 0

    def grow(self, trees: list[Tree], decoders: int, prefills: bool) -> None:
        """Leaves each tree with the nodes to verify marked."""
        self._drafting_s = 0.0
        if not trees or (prefills and not self._shape.fixed):  # A prefill is compute-bound.
            return
        rate = self._rate(decoders)
        if not self._starts([tree.state for tree in trees], decoders, rate):
            return
        began = self._clock()
        growing = self._ready(trees)
        nodes: list[Node] = []
        count = 0
        while growing and self._expand(growing):
            nodes, count = self._choose(trees, decoders, rate)
            row_cost = self._row_cost(decoders + count, rate)
            if count:  # A new node may also take the row of the worst.
                row_cost = min(row_cost, nodes[count - 1].chance)
            expected_gain = sum(self._advance(tree, row_cost) for tree in growing)
            growing = [tree for tree in growing if tree.frontier]
            if expected_gain < rate * self._draft_s(sum(len(tree.frontier) for tree in growing)):
                break
        turn, phase = divmod(self._steps, EXPLORE_EVERY)
        self._steps += 1
        if phase == 4 and not self._shape.fixed:
            factor = EXPLORATIONS[turn % len(EXPLORATIONS)]
            count = max(0, int((decoders + count) * factor) + (factor > 1) - decoders)
        for node in nodes[:count]:
            node.verified = True
        self._drafting_s = self._clock() - began

    def prefill_draft(self, states: list[DraftState], rows: int, running: int) -> None:
        """Let the proposer read what the target has just read, if it is likely to be asked."""
        rate = self._rate(running)
        gain = self.acceptance.expected_gain(1, self._row_cost(running, rate))
        if self._shape.fixed or (running <= FEW_SEQUENCES and gain > rate * self._draft_s(1)):
            unfinished = [state for state in states if state.remaining > 1]
            self._catch_up(unfinished, min(rows, self._max_batch_tokens))

    def record(self, decoders: int, nodes: int, tokens: int, verify_s: float) -> None:
        """Learn from a step of decoding alone."""
        self._verify_s.record(decoders + nodes, verify_s)
        seconds = verify_s + self._drafting_s
        self._tokens = 0.95 * self._tokens + tokens
        plain = decoders * seconds / self._verify_s(decoders)
        self._plain_tokens = 0.95 * self._plain_tokens + plain
        if not self._drafting_s:
            self._credit_s += self._probe_share * seconds
        elif self._probing:
            self._credit_s -= self._drafting_s
            self._probing = self._credit_s > 0

    def _rate(self, decoders: int) -> float:
        gain = max(1, self._tokens / self._plain_tokens)
        return 0 if self._shape.fixed else gain * decoders / self._verify_s(decoders)

    def _row_cost(self, rows: int, rate: float) -> float:
        """In tokens, of one more row. Tiles make some rows free, so it is the mean of two."""
        return rate * max(0, self._verify_s(rows + 2) - self._verify_s(rows)) / 2

    def _starts(self, states: list[DraftState], decoders: int, rate: float) -> bool:
        backlogs = [self._proposer.backlog(state) for state in states]
        rows: float = len(states)
        for state, late in zip(states, backlogs, strict=True):
            if late:  # It is paid once. An answer is likely to go on for as long as it has.
                rows += late / max(1, min(state.remaining / 2, 64 + state.generated))
        gain_each = self.acceptance.expected_gain(1, self._row_cost(decoders, rate))
        if len(states) * gain_each >= rate * self._draft_s(rows):
            self._probing = False
            return True
        probe_s, self._probe_share = self._draft_s(len(states)), SHORT_PROBE_SHARE
        if any(backlogs):
            probe_s = self._draft_s(sum(backlogs)) + PROBE_STEPS * probe_s
            self._probe_share = PROBE_SHARE
        self._probing |= self._credit_s > probe_s
        return self._probing

    def _ready(self, trees: list[Tree]) -> list[Tree]:
        """Those whose backlog fits into this step. The others get a little nearer."""
        if not any(self._proposer.backlog(tree.state) for tree in trees):
            return trees
        groups = Counter(tree.state.first_page for tree in trees)  # Each has the plan's rows.
        most = CATCH_UP_ROWS + self._shape.rows
        rooms = {group: min(most, self._max_batch_tokens - n) for group, n in groups.items()}
        ready, late = [], []
        for tree in trees:
            if (backlog := self._proposer.backlog(tree.state)) <= rooms[tree.state.first_page]:
                ready.append(tree)
                rooms[tree.state.first_page] -= backlog
            else:
                late.append(tree.state)
        self._catch_up(late, min((rooms[state.first_page] for state in late), default=0))
        return ready

    def _catch_up(self, states: list[DraftState], rows: int) -> None:
        if rows := min(rows, sum(map(self._proposer.backlog, states))):
            began = self._clock()
            self._proposer.catch_up(states, rows)
            self._drafted(rows, began)

    def _expand(self, trees: list[Tree]) -> bool:
        """Gives each frontier its children, which become the frontier. False: none had any."""
        rows = sum(len(tree.frontier) for tree in trees)
        rows += sum(self._proposer.backlog(tree.state) for tree in trees if not tree.expanded)
        began = self._clock()
        draft_tokens = iter(self._proposer.propose(trees))
        for tree in trees:
            for parent in tree.frontier:
                parent.expanded = True
                for index, (token, confidence) in enumerate(next(draft_tokens)):
                    chance = parent.chance * self.acceptance.chance(confidence, index)
                    node = Node(token, parent, parent.depth + 1, confidence, chance)
                    parent.children.append(node)
            tree.frontier = [child for parent in tree.frontier for child in parent.children]
            tree.nodes += tree.frontier
        self._drafted(rows, began)
        return any(tree.frontier for tree in trees)

    def _drafted(self, rows: int, began: float) -> None:
        self._draft_s.record(rows, self._clock() - began)

    def _advance(self, tree: Tree, row_cost: float) -> float:
        """Cuts the frontier down to the nodes worth expanding, and gives what they should gain."""
        depth = min(self._shape.depth, tree.slots)
        most = min(self._shape.top_k, tree.slots - tree.expanded)
        best = sorted(tree.frontier, key=_by_chance, reverse=True)[:most]
        tree.frontier = [node for node in best if node.depth < depth and node.chance >= row_cost]
        tree.expanded += len(tree.frontier)
        return sum(self.acceptance.expected_gain(node.chance, row_cost) for node in tree.frontier)

    def _choose(self, trees: list[Tree], decoders: int, rate: float) -> tuple[list[Node], int]:
        """The nodes that fit, best first, and how many to verify. A parent precedes its child."""
        nodes: list[Node] = []
        for tree in trees:
            ranked = sorted(tree.nodes, key=_by_chance, reverse=True)
            nodes += ranked[: min(tree.slots, self._shape.nodes)]
        nodes.sort(key=_by_chance, reverse=True)
        tokens = accumulate(map(_by_chance, nodes), initial=0.0)
        gains = ((t - rate * self._verify_s(decoders + n), n) for n, t in enumerate(tokens))
        return nodes, max(gains)[1]
