"""The threads that do file jobs, on a disk that hangs."""

from threading import Event
from types import SimpleNamespace

from ferrule.config.settings import Settings
from ferrule.memory.page_files import PageFiles
from ferrule.protocol.tiers import LookedUp, Lookup, Stalled
from ferrule.worker import storage
from tests.support.server import wait_until


def test_lookups_do_not_pile_up_behind_one_that_hangs(monkeypatch):
    is_back, jobs, heard = Event(), [Lookup(0, [b"a"], 0, [], 0)], []
    monkeypatch.setattr(storage, "STALL_S", 0)
    monkeypatch.setattr(PageFiles, "existing", lambda *_, **__: is_back.wait() and [b"a"])
    scheduler = SimpleNamespace(tiers=SimpleNamespace(jobs=jobs), hear=heard.append)
    threads = storage.StorageThreads(Settings(model_path="m"), scheduler, None, lambda: None)
    wait_until(lambda: threads.exchange() or Stalled() in heard)

    jobs.append(Lookup(1, [b"a"], 0, [], 0))
    threads.exchange()
    assert LookedUp(1, 0, set()) in heard

    is_back.set()
    wait_until(lambda: threads.exchange() or LookedUp(0, 1, set()) in heard)
    assert LookedUp(1, 1, set()) not in heard
