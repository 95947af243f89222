"""The page pool: which pages are free, which a sequence holds, and which only the cache holds."""

from collections import Counter
from collections.abc import Iterator
from heapq import heappop, heappush

from ferrule.protocol.plan import Plan
from ferrule.scheduler.radix import EVICTED, Key, RadixTree
from ferrule.scheduler.sequence import Sequence

MIN_HEADROOM_PAGES = 2


class FreeList:
    """Hands out the numbers below `size`, lowest first: memory is committed on first touch."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.untouched = 0  # this number and those above it were never handed out
        self.returned: list[int] = []  # a heap

    def __len__(self) -> int:
        return self.size - self.untouched + len(self.returned)

    def take(self) -> int:
        if self.returned:
            return heappop(self.returned)
        assert self.untouched < self.size
        self.untouched += 1
        return self.untouched - 1

    def give(self, number: int) -> None:
        heappush(self.returned, number)


class PagePool:
    def __init__(self, plan: Plan, caching: bool, empty: bool = False) -> None:
        """An `empty` pool has only the pages that it is granted."""
        self.granted = 0 if empty else plan.pages
        self.free = FreeList(self.granted)
        self._plan = plan
        self.tree = RadixTree()
        self._caching = caching
        self._page_size = plan.kv.page_size
        self._pages_for = plan.kv.pages_for

    @property
    def available(self) -> int:
        return len(self.free) + len(self.tree.idle)

    def take(self) -> int:
        return self.free.take() if self.free else self.tree.evict()

    def flush(self) -> None:
        while self.tree.idle:
            self.free.give(self.tree.evict())

    def grant(self, pages: list[int]) -> None:
        self.granted += len(pages)
        for page in pages:
            self.free.give(page)

    def empty_extents(self, evict: bool) -> Iterator[int]:
        """The extents with no page in use, highest first; then those that eviction empties."""
        assert self._plan.elastic
        size, extent = self._plan.elastic.extent_pages, self._plan.extent
        free = Counter(page // size for page in self.free.returned)
        yield from sorted((e for e, count in free.items() if count == len(extent(e))), reverse=True)
        while evict and self.tree.idle:
            self.free.give(page := self.tree.evict())
            free[page // size] += 1
            if free[page // size] == len(extent(page // size)):
                yield page // size

    def withdraw(self, empty_extents: set[int]) -> None:
        assert self._plan.elastic
        size, before = self._plan.elastic.extent_pages, len(self.free)
        self.free.returned = sorted(p for p in self.free.returned if p // size not in empty_extents)
        self.granted -= before - len(self.free)

    def next_key(self, sequence: Sequence, within: int) -> Key | None:
        """The edge after a sequence's path, if its first `within` tokens fill that page."""
        cached_prefix = sequence.cached_prefix
        end = (len(cached_prefix) + 1) * self._page_size
        if end > within or not self._caching:
            return None
        parent = cached_prefix[-1] if cached_prefix else sequence.request.cache_key
        return parent, sequence.tokens[end - self._page_size : end].tobytes()

    def match(self, sequence: Sequence) -> int:
        """Give the tokens that the cache has for a waiting sequence, and put them in its path.

        The search carries on from the last one, so a long wait does not walk a long path again.
        """
        cached_prefix, reusable = sequence.cached_prefix, sequence.reusable
        while cached_prefix and cached_prefix[-1].page == EVICTED:
            cached_prefix.pop()
        while (key := self.next_key(sequence, reusable)) and (node := self.tree.nodes.get(key)):
            cached_prefix.append(node)
        return len(cached_prefix) * self._page_size

    def pages_needed(self, sequence: Sequence) -> int:
        """By how much `available` falls if a matched sequence acquires its pages."""
        shared = sum(1 for node in sequence.cached_prefix if node.ref_count)
        return self._pages_for(len(sequence.tokens)) - shared

    def headroom(self, sequence: Sequence) -> int:
        """The pages to keep available for a sequence's growth when others ask to be admitted.

        Few sequences reach their limit, so this bets on half as much output again. Each return
        from a pre-emption thus has room for a fixed share more, which rules out thrashing.
        """
        length = len(sequence.tokens)
        most = self._pages_for(sequence.max_length - 1) - self._pages_for(length)
        likely = max(MIN_HEADROOM_PAGES, self._pages_for((length - sequence.prompt_length) // 2))
        return max(0, min(most, likely))

    def acquire(self, sequence: Sequence) -> None:
        """Give a matched sequence a page for every token it has, so its prefill cannot stall."""
        self.tree.hold(sequence.cached_prefix)
        missing = self._pages_for(len(sequence.tokens)) - len(sequence.cached_prefix)
        sequence.pages = [node.page for node in sequence.cached_prefix]
        sequence.pages += [self.take() for _ in range(missing)]
        sequence.computed = sequence.planned = len(sequence.cached_prefix) * self._page_size

    def insert(self, sequence: Sequence) -> None:
        """Enter the pages that a sequence has filled into the cache."""
        while key := self.next_key(sequence, sequence.computed):
            node, spare = self.tree.insert(key, sequence.pages[len(sequence.cached_prefix)])
            sequence.cached_prefix.append(node)
            if spare is not None:
                self.free.give(spare)

    def release(self, sequence: Sequence) -> None:
        in_tree = {node.page for node in sequence.cached_prefix}
        for page in sequence.pages:
            if page not in in_tree:
                self.free.give(page)
        self.tree.release(sequence.cached_prefix)
        sequence.pages, sequence.cached_prefix = [], []
        sequence.pages_sent = sequence.computed = sequence.planned = 0
