"""The tiered cache's files: a disk that is slow, fills up, stalls, and loses or damages files."""

from collections import deque

from ferrule.protocol.tiers import (
    FULL,
    EntryRead,
    EntryWritten,
    LookedUp,
    Lookup,
    ReadEntry,
    Stalled,
    Touched,
    WriteEntry,
    entry_name,
)
from tests.simulation.executor import POISON

SPOILT = None, POISON


class Disk:
    """With no `rng` it does every job at once, and has no fault."""

    def __init__(self, rig):
        self.rig, self.files = rig, {}
        self.rng, self.speed, self.fault_rate = None, 1, 0
        self.threads = {Lookup: deque(), ReadEntry: deque(), WriteEntry: deque()}

    @property
    def busy(self):
        tiers = self.rig.scheduler.tiers
        return bool(tiers and (tiers.jobs or any(self.threads.values())))

    def act(self):
        scheduler, host = self.rig.scheduler, self.rig.executor.host_cache
        if not scheduler.tiers:
            return
        for job in scheduler.tiers.jobs:
            self.threads.get(type(job), self.threads[WriteEntry]).append(job)
        scheduler.tiers.jobs.clear()
        for job in self.threads[ReadEntry]:  # A read may change its buffers at any time.
            host.update(dict.fromkeys(job.buffers, SPOILT))
        for jobs in self.threads.values():
            while jobs and (not self.rng or self.rng.random() < self.speed):
                scheduler.hear(self._run(jobs.popleft()))
        if self._fails() and (self.threads[Lookup] or self.threads[ReadEntry]):
            self.rig.seen["stalled disk"] += 1
            scheduler.hear(Stalled())
        if self._fails() and self.files:
            del self.files[self.rng.choice(list(self.files))]

    def _fails(self):
        return self.rng and self.rng.random() < self.fault_rate

    def _run(self, job):
        files, host, seen = self.files, self.rig.executor.host_cache, self.rig.seen
        if isinstance(job, Lookup):
            pages = job.known
            while pages < len(job.digests) and entry_name(job.digests[pages], FULL) in files:
                pages += 1
            names = {entry_name(d, k) for d in job.digests[job.first : pages] for k in job.kinds}
            seen["abort amid a lookup"] += job.sequence_id not in self.rig.live
            return LookedUp(job.sequence_id, pages, names & files.keys())
        if isinstance(job, ReadEntry):
            if self._fails() or job.name not in files:
                files.pop(job.name, None)
                seen["failed read"] += 1
                return EntryRead(False)
            host.update(zip(job.buffers, files[job.name], strict=True))
            return EntryRead(True)
        if isinstance(job, WriteEntry):
            content = [host[buffer] for buffer in job.buffers]
            if self._fails():
                seen["failed write"] += 1
                return EntryWritten(False)
            assert files.setdefault(job.name, content) == content, "one name has two contents"
            return EntryWritten(True)
        missing = [name for name in job.names if name not in files]
        seen["a used file is gone"] += bool(missing)
        return Touched(missing)
