"""A sequence as speculation sees it, its tree of draft tokens, and the Proposer protocol."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ferrule.protocol.noise import noise_key
from ferrule.protocol.step import NewSequence


class DraftState:
    """A copy of the target's state for one sequence, kept up to date from the steps alone."""

    def __init__(self, new: NewSequence, first_page: int = 0) -> None:
        self.req_index = new.req_index
        self.first_page = first_page  # of its group, among the pages of all
        self.request = new.request
        self.key = noise_key(new.request.sampling.seed, new.choice)
        self.tokens = new.request.prompt.tolist() + new.output
        self.pages: list[int] = []  # of the target's first cache group
        self.computed = new.cached
        self.ended = False  # it has stopped, though a step that was built ahead may still run it

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - self.generated


@dataclass(slots=True, eq=False)
class Node:
    token: int
    parent: "Node | None" = None
    depth: int = 0
    confidence: float = 1.0  # the proposer's own, that it follows its parent
    chance: float = 1.0  # that the model takes the whole path to it
    children: list["Node"] = field(default_factory=list)  # best first
    number: int = -1  # in the draft's tree while that grows, then in the target's
    expanded: bool = False  # the proposer was asked for its children
    verified: bool = False

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children if child.token == token), None)


class Tree:
    def __init__(self, state: DraftState, slots: int) -> None:
        self.state = state
        self.slots = slots
        self.root = Node(state.tokens[-1])
        self.frontier = [self.root]  # the nodes whose children are to be drafted next
        self.expanded = 0  # nodes that have been on the frontier, but for the root
        self.nodes: list[Node] = []  # all but the root, parents first

    def lay_out(self) -> list[tuple[int, int]]:
        """Numbers the verified nodes. The likeliest path comes first: its KV needs no move."""

        def below(parent: Node) -> Iterator[tuple[Node, Node]]:
            for node in parent.children:
                if node.verified:
                    yield node, parent
                    yield from below(node)

        pairs = list(below(self.root))
        for number, (node, _) in enumerate(pairs):
            node.number = number
        return [(node.token, parent.number) for node, parent in pairs]


DraftTokens = list[tuple[int, float]]
"""Distinct tokens that may follow a node, best first, each with a confidence between 0 and 1."""


class Proposer(Protocol):
    """A wrong draft token costs time and nothing else."""

    def admit(self, state: DraftState) -> None:
        """A new sequence replaces any earlier one at its `req_index`."""

    def recycle(self, pages: list[int]) -> None:
        """These pages, numbered over all groups, are about to hold other tokens."""

    def backlog(self, state: DraftState) -> int:
        """The rows to compute, beside the root's, before it can draft for the sequence."""

    def catch_up(self, states: list[DraftState], rows: int) -> None:
        """Compute up to so many rows of their backlogs."""

    def propose(self, trees: list[Tree]) -> list[DraftTokens]:
        """For each node of each frontier, in order. All the frontiers are at one depth."""
