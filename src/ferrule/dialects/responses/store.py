"""Keeps finished responses in memory, for `previous_response_id` and to be read again."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from threading import Lock
from typing import NamedTuple

ENTRY_BYTES = 512  # the Python objects around one response
LINK_BYTES = 8  # a reference to one turn


class StoredResponse(NamedTuple):
    response: bytes  # as JSON
    turns: tuple[bytes, ...]  # its conversation: for each response so far, a JSON list of items

    @property
    def own_bytes(self) -> int:
        return ENTRY_BYTES + len(self.response) + LINK_BYTES * len(self.turns)


class _TenantResponses:
    """Responses share the turns that they have in common, and each turn counts once."""

    def __init__(self) -> None:
        self.by_id: OrderedDict[str, StoredResponse] = OrderedDict()  # least recently used first
        self.used_bytes = 0
        self._users: Counter[int] = Counter()  # of each turn, by its identity

    def add(self, response_id: str, stored: StoredResponse) -> None:
        self.by_id[response_id] = stored
        self.used_bytes += stored.own_bytes
        self.used_bytes += sum(len(turn) for turn in stored.turns if id(turn) not in self._users)
        self._users.update(map(id, stored.turns))

    def remove(self, response_id: str) -> None:
        stored = self.by_id.pop(response_id)
        self.used_bytes -= stored.own_bytes
        for turn in stored.turns:
            self._users[id(turn)] -= 1
            if not self._users[id(turn)]:
                del self._users[id(turn)]
                self.used_bytes -= len(turn)


class ResponseStore:
    """Each tenant has a fixed share, so none can evict another's. Any thread may call it."""

    def __init__(self, share_bytes: Callable[[], int]) -> None:
        """`share_bytes` is a function because the plan is made after the routes are."""
        self._share_bytes, self._lock = share_bytes, Lock()
        self._tenants: dict[str, _TenantResponses] = defaultdict(_TenantResponses)

    def put(self, tenant: str, response_id: str, stored: StoredResponse) -> bool:
        """False, with nothing evicted, if it alone is larger than the tenant's share."""
        share = self._share_bytes()
        if stored.own_bytes + sum(map(len, stored.turns)) > share:
            return False
        with self._lock:
            responses = self._tenants[tenant]
            responses.add(response_id, stored)
            while responses.used_bytes > share:
                responses.remove(next(iter(responses.by_id)))
        return True

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            by_id = self._tenants[tenant].by_id
            if response_id in by_id:
                by_id.move_to_end(response_id)
            return by_id.get(response_id)

    def delete(self, tenant: str, response_id: str) -> bool:
        with self._lock:
            responses = self._tenants[tenant]
            if found := response_id in responses.by_id:
                responses.remove(response_id)
            return found


def not_stored(response_id: str) -> str:
    """The same words whether or not another tenant has it."""
    return (
        f"No response with the id {response_id!r:.80} is stored. The server keeps the most "
        "recently used ones until it stops. Send the whole conversation as input."
    )
