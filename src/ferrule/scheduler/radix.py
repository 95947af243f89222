"""The radix tree that finds cached pages by their tokens, and the order in which they leave."""

from collections import OrderedDict

from msgspec import Struct

EVICTED = -1
from ferrule.protocol.request import CacheKey


class RadixNode(Struct, eq=False, gc=False):
    """One full page. Nodes point only at their parents, so the collector need not visit them."""

    key: "Key"
    page: int  # EVICTED once the node has left the tree
    ref_count: int = 0


Key = tuple[RadixNode | CacheKey, bytes]
"""An edge: the parent (for a first page, the CacheKey) and the page's tokens."""


class RadixTree:
    """A tree with one page of tokens on each edge.

    Sequences hold whole paths from the root and release them leaf first. So a node always comes
    after its children among the idle ones, and the least recently used node is always a leaf.
    """

    def __init__(self) -> None:
        self.nodes: dict[Key, RadixNode] = {}
        self.idle: OrderedDict[RadixNode, None] = OrderedDict()  # held by nobody, oldest first

    def insert(self, key: Key, page: int) -> tuple[RadixNode, int | None]:
        """Offer a page and hold its node. Also gives the page that this made spare, if any.

        Where the tokens are in the tree already, an idle copy gives way to the new one. A copy
        that others are reading stays, and the offered page remains the caller's own.
        """
        node, spare = self.nodes.get(key), None
        if node is None:
            node = self.nodes[key] = RadixNode(key, page)
        elif not node.ref_count:
            del self.idle[node]
            spare, node.page = node.page, page
        node.ref_count += 1
        return node, spare

    def hold(self, cached_prefix: list[RadixNode]) -> None:
        for node in cached_prefix:
            if not node.ref_count:
                del self.idle[node]
            node.ref_count += 1

    def release(self, cached_prefix: list[RadixNode]) -> None:
        for node in reversed(cached_prefix):
            node.ref_count -= 1
            if not node.ref_count:
                self.idle[node] = None

    def evict(self) -> int:
        """Remove the least recently used leaf and give its page."""
        node, _ = self.idle.popitem(last=False)
        del self.nodes[node.key]
        page, node.page = node.page, EVICTED
        return page
