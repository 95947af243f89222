"""The radix tree that finds cached pages by their tokens, and the order in which they leave."""

from collections import OrderedDict

from msgspec import Struct

from ferrule.protocol.request import CacheKey

Pages = tuple[int, ...]
"""For one page of tokens: a page of each cache group that has one lifetime."""


class RadixNode(Struct, eq=False, gc=False):
    """One full page of tokens. Nodes point only at their parents, so the collector skips them."""

    key: "Key"
    pages: Pages  # of the full groups, if there are any
    ref_count: int = 0
    evicted: bool = False
    interactive: bool = False  # such a sequence has held it, and so also all of its ancestors


Key = tuple[RadixNode | CacheKey, bytes]
"""An edge: the parent (for a first page, the CacheKey) and the page's tokens and pictures."""


class RadixTree:
    """A tree with one page of tokens on each edge.

    Sequences hold whole paths from the root and release them leaf first. So a node always comes
    after its children among the idle ones, and the least recently used node is always a leaf.
    """

    def __init__(self) -> None:
        self.nodes: dict[Key, RadixNode] = {}
        self.idle: OrderedDict[RadixNode, None] = OrderedDict()  # held by nobody, oldest first
        # Those of them that only background work has held. They go first, so that a batch does
        # not push out the chats' earlier turns.
        self._expendable: OrderedDict[RadixNode, None] = OrderedDict()

    def insert(self, key: Key, pages: Pages) -> tuple[RadixNode, Pages]:
        """Offer pages and hold their node. Also gives any pages that they replace.

        Where the tokens are in the tree already, an idle copy gives way to the new one. A copy
        that others are reading stays, and the offered pages remain the caller's own.
        """
        node = self.nodes.get(key)
        replaced: Pages = ()
        if node is None:
            node = self.nodes[key] = RadixNode(key, pages)
        elif not node.ref_count:
            self._end_idle(node)
            replaced, node.pages = node.pages, pages
        node.ref_count += 1
        return node, replaced

    def hold(self, cached_prefix: list[RadixNode]) -> None:
        for node in cached_prefix:
            if not node.ref_count:
                self._end_idle(node)
            node.ref_count += 1

    def release(self, cached_prefix: list[RadixNode], background: bool = False) -> None:
        for node in reversed(cached_prefix):
            node.ref_count -= 1
            node.interactive |= not background
            if not node.ref_count:
                self.idle[node] = None
                if not node.interactive:
                    self._expendable[node] = None

    def evict(self) -> RadixNode:
        """Remove the least recently used leaf."""
        self._end_idle(node := next(iter(self._expendable or self.idle)))
        del self.nodes[node.key]
        node.evicted = True
        return node

    def _end_idle(self, node: RadixNode) -> None:
        del self.idle[node]
        self._expendable.pop(node, None)


class Attachment(Struct, eq=False, gc=False):
    numbers: tuple[int, ...]  # window pages, or one checkpoint
    ref_count: int = 0
    wanted: bool = False  # a hit that is likely would need it


class Attachments:
    """What one lifetime keeps on some of the nodes. Whoever holds one also holds its node."""

    def __init__(self) -> None:
        self.of: dict[RadixNode, Attachment] = {}
        # The idle ones, oldest first. Those that a sequence left behind are evicted first.
        self.behind: OrderedDict[RadixNode, None] = OrderedDict()
        self.kept: OrderedDict[RadixNode, None] = OrderedDict()

    @property
    def idle(self) -> int:
        return len(self.behind) + len(self.kept)

    def insert(self, node: RadixNode, numbers: tuple[int, ...]) -> tuple[int, ...] | None:
        """Attach and hold them, and give any that they replace. None: others hold a copy."""
        attachment = self.of.setdefault(node, Attachment(()))
        if attachment.ref_count:
            return None
        replaced, attachment.numbers = self.hold(node), numbers
        return replaced

    def hold(self, node: RadixNode) -> tuple[int, ...]:
        self.behind.pop(node, None)
        self.kept.pop(node, None)
        self.of[node].ref_count += 1
        return self.of[node].numbers

    def release(self, node: RadixNode, wanted: bool) -> None:
        attachment = self.of[node]
        attachment.ref_count -= 1
        attachment.wanted |= wanted
        if not attachment.ref_count:
            (self.kept if attachment.wanted else self.behind)[node] = None

    def remove(self, node: RadixNode) -> tuple[int, ...]:
        """Detach what the node has, if anything. Nobody may hold it."""
        self.behind.pop(node, None)
        self.kept.pop(node, None)
        return self.of.pop(node).numbers if node in self.of else ()

    def evict(self) -> tuple[int, ...]:
        return self.remove(next(iter(self.behind or self.kept)))
