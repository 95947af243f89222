"""Sends each sequence to one attention group of one replica, by cached prefix and by load.

The pools' radix trees are in the workers. The router keeps a likeness of each: the prompts that it
sent there last, as many as the pool would hold.
"""

from collections import OrderedDict
from itertools import accumulate

from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Request

SPAN_TOKENS = 64  # prefixes are matched so many at a time
SLACK = 4
"""A prefix draws a sequence to a lane with up to this many, or a quarter, more than another."""


class Lane:
    """One group of one replica. SGLang calls its place in the list a DP rank."""

    def __init__(self, replica: int, group: int) -> None:
        self.replica, self.group = replica, group
        self.sequences = self.prompt_tokens = 0  # of those that are live
        self.running = 0  # how many of those have left the queue
        self.prefixes: OrderedDict[int, None] = OrderedDict()  # hashes, least recently used first

    def release(self, request: Request, ran: bool) -> None:
        self.sequences -= 1
        self.running -= ran
        self.prompt_tokens -= len(request.prompt)


class Router:
    def __init__(self, replicas: int, groups: int, caching: bool) -> None:
        self.lanes = [Lane(r, group) for r in range(replicas) for group in range(groups)]
        self._caching = caching and len(self.lanes) > 1

    def assign(self, request: Request, plan: Plan, lanes: list[Lane]) -> Lane:
        """Chooses among these lanes. Call its `release` when the sequence ends."""
        prefixes = _prefixes(request) if self._caching else []
        least = min(lane.sequences for lane in lanes)
        near = (lane for lane in lanes if lane.sequences <= least + max(SLACK, least // 4))

        def merit(lane: Lane) -> tuple[int, int, int]:
            known = next(
                (i for i, p in enumerate(prefixes) if p not in lane.prefixes), len(prefixes)
            )
            # A system prompt that all requests share must not draw them all to one place.
            return known * (2 * known > len(prefixes)), -lane.sequences, -len(lane.prefixes)

        lane = max(near, key=merit)
        lane.sequences += 1
        lane.prompt_tokens += len(request.prompt)
        for prefix in reversed(prefixes):  # so that a prefix outlives what follows it
            lane.prefixes[prefix] = None
            lane.prefixes.move_to_end(prefix)
        while len(lane.prefixes) * SPAN_TOKENS > plan.pages * plan.kv.page_size:
            lane.prefixes.popitem(last=False)
        return lane

    def flush(self) -> None:
        for lane in self.lanes:
            lane.prefixes.clear()


def _prefixes(request: Request) -> list[int]:
    """A hash of the prompt up to the end of each whole span."""
    prompt, ends = request.prompt, range(SPAN_TOKENS, len(request.prompt) + 1, SPAN_TOKENS)
    spans = (prompt[end - SPAN_TOKENS : end] for end in ends)
    salt = hash(request.cache_salt)
    return list(accumulate(spans, lambda key, span: hash((key, *span)), initial=salt))[1:]
