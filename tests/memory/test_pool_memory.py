"""The pool leaves the system a margin, and need not ask for each chunk."""

from ferrule.memory import pool_memory as memory
from ferrule.memory.pool_memory import MARGIN_BYTES, HostSpace
from ferrule.protocol.footprint import CHUNK_BYTES


def test_commits_stop_at_the_margin_and_go_on_when_memory_returns(monkeypatch):
    space, free_chunks, readings = HostSpace.reserve(CHUNK_BYTES), 40, []

    def free_memory_bytes():
        readings.append(free_chunks)
        return MARGIN_BYTES + free_chunks * CHUNK_BYTES

    monkeypatch.setattr(memory, "free_memory_bytes", free_memory_bytes)
    while space.commit([0]):
        free_chunks -= 1
    assert readings == [40, 23, 6, 0]

    free_chunks = 1
    assert not space.commit([0, 1])
    assert space.commit([0])
