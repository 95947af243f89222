"""Members of a pool never hold more than it has, with no lock, whoever dies."""

import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ferrule.cli.main import main
from ferrule.memory.budget import PoolMember, divide
from ferrule.memory.registry import MemoryDemand, PoolRegistry, pools_folder
from ferrule.protocol.footprint import CHUNK_BYTES, Footprint
from ferrule.utils.errors import StartError


def join(name, floor, size=100):
    registry = PoolRegistry("pool")
    member, alive = registry.enter()
    joined = PoolMember(registry, member, name, floor, size)
    joined.die = lambda: (os.close(alive), os.close(joined.bell))
    return joined


@pytest.mark.parametrize(
    ("demands", "shares"),
    [
        ([(10, 0, 0, 0), (10, 0, 500, 500)], [10, 90]),  # An idle one keeps its floor.
        ([(10, 80, 0, 80), (10, 0, 60, 60)], [40, 60]),  # Sequences come before a cache.
        ([(10, 0, 500, 500), (30, 0, 70, 70)], [50, 50]),
        ([(10, 0, 500, 500), (70, 0, 500, 500)], [30, 70]),
        ([(10, 0, 20, 30), (10, 0, 20, 40)], [30, 40]),
    ],
)
def test_shares(demands, shares):
    assert divide(100, [MemoryDemand(*demand) for demand in demands]) == shares


def test_a_busy_member_rings_an_idle_one_and_gets_what_that_gives_up():
    idle, busy = join("idle", 10), join("busy", 10)
    assert idle.hold(90)
    assert idle.negotiate(MemoryDemand(10, 90, 0, 90), 0, 90) == (90, 90)

    assert busy.negotiate(MemoryDemand(10, 0, 70, 70), 0, 0) == (70, 10)
    assert not busy.hold(11)
    assert os.read(idle.bell, 9) == b"!"
    assert idle.negotiate(MemoryDemand(10, 90, 0, 90), 0, 90)[0] == 30
    assert idle.hold(30)
    assert busy.hold(70)


def test_a_dead_member_s_share_comes_back():
    first, second = join("first", 10), join("second", 10)
    assert first.hold(90)

    first.die()

    assert second.hold(100)
    assert [record.name for record in PoolRegistry("pool").records().values()] == ["second"]


def test_with_a_full_folder_a_member_stays_within_its_last_record(monkeypatch, capsys):
    def fail(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    grown, fresh = join("grown", 10), join("fresh", 10)
    assert grown.hold(40)
    files = set((pools_folder() / "pool").iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail)

        assert grown.negotiate(MemoryDemand(10, 40, 80, 80), 40, 0)[1] == 40
        assert [grown.hold(n) for n in (41, 20, 40)] == [False, True, True]
        assert [fresh.hold(n) for n in (11, 10)] == [False, True]
        restarted = PoolMember(PoolRegistry("pool"), fresh._id, "fresh", 10, 100)
        assert restarted.hold(10)
        assert main(["pool", "--size", "1G"]) == 1
        assert "No space left on device. Nothing was changed." in capsys.readouterr().err
        assert set((pools_folder() / "pool").iterdir()) == files
        with pytest.raises(OSError, match=r"Cannot write .* No space left"):
            join("new", 10)

    assert grown.hold(80)


def test_members_that_grow_at_once_never_pass_the_size():
    members, held, peaks = [join(str(n), 5) for n in range(4)], [0] * 4, []

    def churn(index):
        rng = random.Random(index)
        for _ in range(150):
            if members[index].hold(wanted := rng.randint(20, 70)):
                held[index] = wanted
                time.sleep(0.0005)
                peaks.append(sum(held))
            held[index] = 0
            members[index].hold(0)

    list(ThreadPoolExecutor().map(churn, range(4)))

    assert 70 < max(peaks) <= 100


def test_a_newcomer_names_the_member_that_keeps_its_floor_from_it(monkeypatch):
    monkeypatch.setattr("ferrule.memory.budget.FLOOR_TIMEOUT_S", 0)
    assert join("stopped", 10).hold(100)

    with pytest.raises(StartError, match=r"'stopped', of process .* is not giving up"):
        join("new", 10)


def test_floors_that_do_not_fit_are_refused_with_the_numbers():
    join("first", 60_000_000, 100_000_000)

    with pytest.raises(StartError, match=r"has 100 MB.* 110 MB: 60 MB for 'first', 50 MB for 'b'"):
        join("b", 50_000_000, 10**12)


@pytest.mark.parametrize("name", ["", "..", "a/b", "x" * 65, "é"])
def test_a_pool_s_name_is_no_path(name):
    with pytest.raises(StartError, match="letters, digits"):
        PoolRegistry(name)


def test_a_chunk_that_two_extents_share_stays_until_both_have_gone():
    footprint = Footprint([CHUNK_BYTES * 3 // 4])

    assert [footprint.add(range(n, n + 1)) for n in range(3)] == [[[0]], [[1]], [[2]]]
    assert [footprint.remove(range(n, n + 1)) for n in (1, 0, 2)] == [[[]], [[0]], [[1, 2]]]
    assert footprint.bytes == 0
