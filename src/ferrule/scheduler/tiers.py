"""The scheduler's part in the tiered cache: what host memory and files have of each sequence.

Entries are named by their content, so all DP ranks share them. A copy pins no page of the device:
the executor makes a step's offloads, then its restores, and only then its runs.
"""

from collections import deque
from hashlib import sha256
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from ferrule.protocol.messages import Load
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import CacheKey, Request
from ferrule.protocol.step import Step
from ferrule.protocol.tiers import (
    FULL,
    EntryRead,
    EntryWritten,
    FileEvent,
    FileJob,
    LookedUp,
    Lookup,
    Stalled,
    Touched,
    entry_name,
)
from ferrule.scheduler.host_cache import HostCache, HostEntry
from ferrule.scheduler.offloads import Cached, Offloads
from ferrule.scheduler.pages import PagePool
from ferrule.scheduler.radix import RadixNode
from ferrule.scheduler.restores import Restores, Wanted
from ferrule.scheduler.sequence import Sequence

MOST_FAILURES = 3
"""After so many restores that met a bad file, a sequence does without files."""


class SequenceTiers(Struct):
    pool: PagePool
    dp_rank: int
    digests: list[bytes]  # of the prefix up to the end of each page
    # What files are thought to have: the FULL entries of so many pages, and these of other kinds.
    stored_pages: int = 0
    stored: set[bytes] = set()
    failures: int = 0
    device_hit: int = 0  # the pages from which it could resume without a restore
    resumed: int = 0  # and those from which it did
    offered: int = 0  # the leading pages that need no offload, or are queued for one


class TierScheduler:
    def __init__(self, plan: Plan) -> None:
        assert plan.tiers
        self._kv, self._widths = plan.kv, plan.tiers.widths
        self._identity = plan.tiers.host.identity
        self._windows = list(enumerate(sorted({group.window for group in plan.caches} - {0}), 1))
        self._state = len(self._widths) - 1  # the checkpoints' kind
        self._paged = [kind for kind in range(self._state) if self._widths[kind]]
        self._others = [kind for kind, width in enumerate(self._widths) if width and kind != FULL]
        self.jobs: list[FileJob] = []  # for the worker to take
        self.host = HostCache(plan.tiers.host.staging_buffers)
        self.offloads = Offloads(plan, self.host, self.jobs)
        self.restores = Restores(plan, self.host, self.jobs)
        self._of: WeakKeyDictionary[Sequence, SequenceTiers] = WeakKeyDictionary()
        self._looked_up: dict[int, SequenceTiers] = {}
        self._newest: tuple[Request | None, list[bytes]] = None, []  # choices share their digests
        # For each step in flight, and the one that is being built: the entries that it copies.
        self._steps: deque[tuple[list[HostEntry], list[HostEntry]]] = deque()
        self._step = Step([], [])
        self._file_writes = self._file_faults = 0

    def submit(self, sequence: Sequence, pool: PagePool, dp_rank: int) -> bool:
        """True: it must wait until `hear` names it, since files may have more of its prompt."""
        if sequence.request is not self._newest[0]:
            self._newest = sequence.request, []
            self._extend(self._newest[1], sequence, sequence.prompt_length // self._kv.page_size)
        own = self._of[sequence] = SequenceTiers(pool, dp_rank, self._newest[1])
        if sequence.imports or not self.offloads.has_files:
            return False
        most = sequence.reusable // self._kv.page_size
        reached = self.match(sequence) // self._kv.page_size
        own.stored_pages = sequence.known_pages  # What memory has was also written.
        if reached == most:
            return False
        known = own.stored_pages if self._widths[FULL] else most
        tokens = reached * self._kv.page_size
        first = min([reached, *(self._kv.first_page(w, tokens) for _, w in self._windows)])
        digests = self._digests(sequence, most)[:most]
        self.jobs.append(Lookup(sequence.id, digests, known, self._others, first))
        self._looked_up[sequence.id] = own
        return True

    def hear(self, event: FileEvent) -> list[int]:
        """Gives the sequences whose lookups it ends. Some may have been aborted."""
        match event:
            case LookedUp() if own := self._looked_up.pop(event.sequence_id, None):
                own.stored_pages, own.stored = event.pages, event.others
                return [event.sequence_id]
            case Stalled():
                self.restores.give_up_files()
                ended, self._looked_up = list(self._looked_up), {}
                return ended
            case EntryRead():
                self.restores.read(event.ok)
                self._file_faults += not event.ok
            case EntryWritten():
                self.offloads.written()
                self._file_writes += event.ok
                self._file_faults += not event.ok
            case Touched():
                self.offloads.touched(event.missing)
        return []

    def match(self, sequence: Sequence) -> int:
        """As PagePool.match, but the hit may be one that a restore has to complete."""
        own, size = self._of[sequence], self._kv.page_size
        hit = own.device_hit = own.pool.match(sequence) // size
        if sequence.imports:
            return hit * size
        most, count = sequence.reusable // size, len(sequence.cached_prefix)
        digests, in_host = self._digests(sequence, most), self.host.entries

        def has(page: int, kind: int) -> bool:
            name = entry_name(digests[page], kind)
            return name in in_host or name in own.stored

        if self._widths[FULL]:
            count = max(count, min(own.stored_pages, most))
            while count < most and has(count, FULL):
                count += 1
            sequence.known_pages = count
        else:
            count = most
        if own.pool.states:
            count = own.pool.states.latest_start(sequence, count)
        while count > hit:
            lacking = (
                page
                for kind, window in self._windows
                for page in range(self._kv.first_page(window, count * size), count)
                if not has(page, kind)
            )
            if self._widths[self._state] and not has(count - 1, self._state):
                count -= 1
            elif (page := next(lacking, None)) is not None:
                count = page
            else:
                sequence.hit, sequence.restore_to = min(len(sequence.cached_prefix), count), count
                return count * size
        return hit * size

    def admit(self, sequence: Sequence) -> None:
        """Call once it has its pages. Starts its restore, if it has one."""
        own, end = self._of[sequence], sequence.restore_to
        own.offered = own.resumed = end or sequence.hit
        if end:
            wanted = [
                Wanted(entry_name(own.digests[page], kind), page, kind, numbers)
                for page, kind, numbers in own.pool.to_restore(sequence)
                if self._widths[kind]
            ]
            self.restores.start(sequence, own.dp_rank, wanted, end - own.device_hit)

    def restore(self, sequence: Sequence) -> bool:
        """Give it a share of the step's copies. True: its runs may start in this step."""
        if not self.restores.advance(sequence, self._step.restores, self._steps[-1][1]):
            return False
        size, from_files = self._kv.page_size, self.restores.end(sequence).from_files
        if not sequence.preemptions:
            # A replay restores its output too, but only the prompt's tokens count as cached.
            end = min(sequence.restore_to * size, sequence.prompt_length)
            tokens = max(0, end - self._of[sequence].device_hit * size)
            sequence.restored = max(0, tokens - from_files * size), min(tokens, from_files * size)
        return True

    def offer(self, sequence: Sequence, path: list[RadixNode]) -> None:
        """Queue what it has entered into the cache since the last call."""
        own = self._of[sequence]
        for page in range(own.offered, len(path)):
            # Other checkpoints are soon replaced by later ones. The last is saved at the end.
            has_state = self._widths[self._state] and page + 1 in sequence.likely_hits
            for kind in [*self._paged, self._state] if has_state else self._paged:
                self.offloads.add(*self._entry(sequence, path, page, kind))
        own.offered = max(own.offered, len(path))

    def release(self, sequence: Sequence, path: list[RadixNode]) -> None:
        """Call after the pool's release, with the cached prefix that the sequence held."""
        own = self._of[sequence]
        if sequence in self.restores.of:
            self._abandon(sequence)
            return
        self.offer(sequence, path)
        used = {}
        for page in reversed(range(len(path))):  # A prefix must outlive what follows it.
            kinds = [kind for kind in self._others if own.pool.is_wanted(path[page], kind)]
            for kind in [*kinds, FULL] if self._widths[FULL] else kinds:
                name, cached = self._entry(sequence, path, page, kind)
                used[name] = cached
                if kind == self._state and page >= own.resumed:
                    self.offloads.add(name, cached)
        self.offloads.refresh(used)
        if self.offloads.has_files and not (sequence.stopped or own.failures):
            own.stored_pages = max(own.stored_pages, len(path))
            own.stored = own.stored | used.keys()

    def begin_step(self, step: Step) -> None:
        self._step = step
        self._steps.append((self.offloads.plan(step.offloads), []))

    def cancel_step(self) -> None:
        """The step turned out to be empty."""
        self._steps.pop()

    def commit(self) -> None:
        offloaded, restored = self._steps.popleft()
        for entry in offloaded:
            self.offloads.copied(entry)
        for entry in restored:
            self.host.release(entry)

    def add_to(self, load: Load) -> Load:
        return replace(
            load,
            host_buffers=self.host.free.size - len(self.host.free),
            pending_offloads=self.offloads.pending + sum(len(step[0]) for step in self._steps),
            file_writes=self._file_writes,
            file_faults=self._file_faults,
        )

    def _abandon(self, sequence: Sequence) -> None:
        """Its next match will stop short of the entry that could not be read."""
        own, missing = self._of[sequence], self.restores.end(sequence).missing
        own.failures += 1
        if not missing or own.failures >= MOST_FAILURES:
            own.stored_pages, own.stored = 0, set()
        elif missing.kind == FULL:
            own.stored_pages = min(own.stored_pages, missing.page)
        own.stored = own.stored - {missing.name} if missing else own.stored

    def _entry(
        self, sequence: Sequence, path: list[RadixNode], page: int, kind: int
    ) -> tuple[bytes, Cached]:
        own, digest = self._of[sequence], self._digests(sequence, page + 1)[page]
        return entry_name(digest, kind), Cached(own.pool, own.dp_rank, path[page], kind)

    def _digests(self, sequence: Sequence, pages: int) -> list[bytes]:
        own = self._of[sequence]
        if len(own.digests) < pages:
            if len(own.digests) == sequence.prompt_length // self._kv.page_size:
                own.digests = own.digests.copy()  # Other choices have the same list.
            self._extend(own.digests, sequence, pages)
        return own.digests

    def _root(self, key: CacheKey) -> bytes:
        """Updated weights count by their content, as if the server had started with them."""
        identity = self._identity | ({"the checkpoint": key.weights} if key.weights else {})
        return sha256(ascii((sorted(identity.items()), replace(key, weights=""))).encode()).digest()

    def _extend(self, digests: list[bytes], sequence: Sequence, pages: int) -> None:
        """A client must not be able to make two prefixes collide, so this hash is SHA-256."""
        digest = digests[-1] if digests else self._root(sequence.request.cache_key)
        for page in range(len(digests), pages):
            digest = sha256(digest + sequence.page_content(page, self._kv.page_size)).digest()
            digests.append(digest)
