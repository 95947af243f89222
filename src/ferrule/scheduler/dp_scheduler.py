"""One DP rank's scheduler: it admits sequences, builds its part of each step, and commits it."""

from collections import deque
from collections.abc import Collection
from itertools import count

from msgspec import Struct

from ferrule.config.settings import Settings
from ferrule.protocol.messages import Arrived, Finish, Load, Submit, Update
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import NewSequence, ScheduledSequence, SequenceOutput, Step
from ferrule.scheduler.free_list import FreeList
from ferrule.scheduler.pages import PagePool
from ferrule.scheduler.prefill_budget import PrefillBudget, work_of
from ferrule.scheduler.queue import QUEUE_DEPTH, Queue, by_order
from ferrule.scheduler.sequence import NO_REQ_INDEX, Sequence
from ferrule.scheduler.transfers import TransferScheduler

SHORT_PREFILL_RATIO = 4
"""A prefill this many times shorter than the oldest one shares its steps instead of waiting."""


class InFlightStep(Struct):
    """A step that is built and not yet committed."""

    step: Step
    sequences: list[Sequence]  # aligned with step.scheduled
    prefill_work: float = 0.0
    decoders: int = 0
    exports: list[tuple[Sequence, list[int], bool]] = []  # staging buffers; is it the last?
    flush: bool = False  # it pins an ended sequence's pages, which a Flush must still forget


class DpScheduler:
    """`next_step` may run one step ahead of `commit`, which takes the oldest step in flight.

    A sequence waits, and is then admitted. Each step computes some of its remaining tokens: a
    chunk while there are many, then the one token that the executor sampled last.
    """

    def __init__(
        self, plan: Plan, settings: Settings, number: int, transfers: TransferScheduler, empty: bool
    ) -> None:
        self._plan, self._transfers = plan, transfers
        self._first_req_index = number * plan.max_running_requests
        self._priority_sign = 1 if settings.schedule_low_priority_values_first else -1
        self.pool = PagePool(plan, not settings.disable_radix_cache, empty)
        self._queue = Queue(cache_aware=settings.schedule_policy == "lpm")
        self._prefill_budget = PrefillBudget(plan)
        self._cache_groups = len(plan.caches)
        self._depth = plan.speculation.depth if plan.speculation else 0
        self._req_indices = FreeList(plan.max_running_requests)
        self._arrivals = count()
        self._sequences: dict[int, Sequence] = {}  # all that have not stopped
        self._importing: dict[int, Sequence] = {}  # admitted, and waiting for their KV
        self._exporting: dict[int, Sequence] = {}  # also in one of the next two
        self._prefilling: dict[int, Sequence] = {}  # in order of admission
        self._decoding: dict[int, Sequence] = {}  # every known token is planned, but the newest
        self._in_flight: deque[InFlightStep] = deque()
        self._pool_full = False  # nobody can be admitted until the queue changes or pages return
        self._preemptions = self._prefilled = 0
        self.draining = False  # it admits nobody, until it is down to its share of memory

    @property
    def decoding(self) -> bool:
        return bool(self._decoding)

    @property
    def awaits_peer(self) -> bool:
        return bool(self._importing or self._exporting)

    @property
    def load(self) -> Load:
        waiting = len(self._queue.waiting)
        cached = self.pool.cached
        used = self.pool.granted - len(self.pool.free) - cached
        running = len(self._sequences) - waiting
        return Load(running, waiting, used, cached, self._preemptions, self._prefilled)

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def need(self) -> int:
        """The pages that it would take in the next steps, if the pool had no end."""
        plan, pool = self._plan, self.pool
        lookahead = plan.speculation.slots if plan.speculation else 0
        pages = len(self._decoding) * (1 + plan.kv.pages_for(lookahead)) * self._cache_groups
        if self._req_indices and (front := self._queue.waiting[:QUEUE_DEPTH]):
            needs = sorted(plan.pages_to_run(len(s.tokens)) + pool.headroom(s) for s in front)
            # The cache decides which of them go first, so it may be the largest.
            pages += sum(map(pool.headroom, self._running()))
            pages += sum(needs[-len(self._req_indices) :])
        elif pool.windows:  # A prefill takes its window pages step by step.
            pages += sum(map(pool.headroom, self._prefilling.values()))
        return pages

    def grant(self, pages: list[int]) -> None:
        self.pool.grant(pages)
        self._pool_full = False

    def submit(self, submit: Submit) -> None:
        order = self._priority_sign * submit.request.priority, next(self._arrivals)
        sequence = Sequence(submit, order)
        assert sequence.id not in self._sequences
        assert sequence.max_length <= self._plan.context_length
        self._sequences[sequence.id] = sequence
        self._queue.add(sequence)
        self._pool_full = False

    def abort(self, sequence_id: int) -> None:
        self._stop(self._sequences[sequence_id])
        self._pool_full = False

    def take_import(self, arrived: Arrived) -> None:
        sequence = self._importing[arrived.sequence_id]
        self._transfers.plan_imports(sequence, self.pool, arrived.staging_buffers)
        self.pool.commit(sequence)
        if arrived.complete:
            sequence.imports = False
            self._prefilling[sequence.id] = self._importing.pop(sequence.id)
        self._pool_full = False

    def flush(self) -> None:
        self.pool.flush()
        for in_flight in self._in_flight:
            in_flight.flush = any(sequence.stopped for sequence in in_flight.sequences)
        self._pool_full = False

    def next_step(self, paced: bool) -> Step | None:
        """None means that nothing can run before the next commit or event.

        `paced` says that another group decodes, and would wait for a long step of ours.
        """
        self._prefill_budget.shares_steps = paced
        most_needed = len(self._decoding) * self._cache_groups
        if self.pool.available < most_needed and not self._make_room():
            return None
        in_flight = InFlightStep(Step([], []), [])
        self._decode(in_flight)
        if self._queue.waiting and self._req_indices and not (self._pool_full or self.draining):
            self._admit(in_flight.decoders)
        if self._prefilling:
            self._prefill(in_flight)
        if self._depth and in_flight.decoders:
            self._leave_room_for_drafts(in_flight)
        if self.pool.states:
            self._plan_checkpoints(in_flight)
        if self._exporting:
            self._export(in_flight)
        if not (in_flight.sequences or in_flight.exports):
            if not self._in_flight and self._prefills_lack_pages():
                self._preempt()  # No step is left whose commit could free a page.
                return self.next_step(paced)
            return None
        self._in_flight.append(in_flight)
        return in_flight.step

    def commit(self, results: list[SequenceOutput], seconds: float) -> list[Update]:
        in_flight = self._in_flight.popleft()
        page_size, states = self._plan.kv.page_size, self.pool.states
        updates = []
        runs = zip(in_flight.sequences, in_flight.step.scheduled, results, strict=True)
        for sequence, seq, result in runs:
            rows = seq.rows
            if seq.lookahead_slots:  # It was planned as if every draft token were accepted.
                rows += max(0, len(result.tokens) - 1)
                sequence.planned -= seq.rows + min(seq.lookahead_slots, self._depth) - rows
            sequence.computed += rows
            if sequence.stopped:
                if states:
                    states.commit(sequence, seq, 0)
                self._free_unless_in_flight(sequence)
                continue
            update = sequence.accept(result)
            if sequence.computed % page_size < rows and result.fault is None:
                self.pool.commit(sequence)
            if states:
                states.commit(sequence, seq, rows if result.fault is None else 0)
            if update:
                updates.append(update)
                if update.finish:
                    self._stop(sequence)
        if in_flight.exports:
            updates += self._commit_exports(in_flight)
        if in_flight.prefill_work:
            if self.pool.windows:  # A prefill gives up the pages behind its window.
                self._pool_full = False
            self._prefill_budget.record(in_flight.prefill_work, in_flight.decoders, seconds)
        if in_flight.flush:
            self.pool.flush()
        return updates

    def _running(self) -> Collection[Sequence]:
        return (self._decoding | self._prefilling | self._importing).values()

    def _make_room(self) -> bool:
        """Pre-empt until every decoder can have its next slot. False: commit a step first.

        Pre-emption waits until no step is in flight. That step pins the victim's pages anyway,
        may end a sequence, and has sampled a token that the victim must take with it.
        """
        page_size = self._plan.kv.page_size
        needy = {
            sequence.id
            for sequence in self._decoding.values()
            if sequence.planned == sequence.pages_sent * page_size < sequence.max_length - 1
        }
        while len(needy) * self._cache_groups > self.pool.available:
            if self._in_flight:
                return False
            needy.discard(self._preempt().id)
        return True

    def _prefills_lack_pages(self) -> bool:
        prefills = self._prefilling.values()
        if not (prefills and self.pool.windows):
            return False
        return not any(map(self.pool.rows_with_pages, prefills))

    def _preempt(self) -> Sequence:
        victim = max((self._decoding | self._prefilling).values(), key=by_order)
        self._withdraw(victim)
        victim.preemptions += 1
        self._preemptions += 1
        self._queue.add(victim)
        return victim

    def _decode(self, in_flight: InFlightStep) -> None:
        """Give each decoder one row. The plan has a row and a logit row for every req_index."""
        page_size = self._plan.kv.page_size
        scheduled, sequences = in_flight.step.scheduled, in_flight.sequences
        for sequence in self._decoding.values():
            if sequence.planned >= sequence.max_length - 1:
                continue  # its last token is in flight
            seq = ScheduledSequence(sequence.req_index, sequence.id, 1, [], True)
            if sequence.planned == sequence.pages_sent * page_size:
                seq.pages = self.pool.allocate(sequence, sequence.planned + 1)
            sequence.planned += 1
            scheduled.append(seq)
            sequences.append(sequence)
        in_flight.decoders = len(scheduled)

    def _leave_room_for_drafts(self, in_flight: InFlightStep) -> None:
        """Give decoders lookahead slots from what is left, and plan as if drafts were right."""
        trees, kv = self._plan.speculation, self._plan.kv
        assert trees
        share = min(trees.slots, trees.rows // in_flight.decoders)
        decoders = in_flight.sequences[: in_flight.decoders]
        for sequence, seq in zip(decoders, in_flight.step.scheduled, strict=False):
            # The next step may need a page for every decoder.
            more = self.pool.available // self._cache_groups - len(self._decoding)
            pages = sequence.pages_sent + max(0, more)
            end = min(sequence.planned + share, sequence.max_length - 1, pages * kv.page_size)
            seq.pages += self.pool.allocate(sequence, end)
            seq.lookahead_slots = end - sequence.planned
            sequence.planned += min(seq.lookahead_slots, trees.depth)

    def _plan_checkpoints(self, in_flight: InFlightStep) -> None:
        assert self.pool.states
        runs = zip(in_flight.sequences, in_flight.step.scheduled, strict=True)
        for index, (sequence, seq) in enumerate(runs):
            start, decodes = sequence.planned - seq.rows, index < in_flight.decoders
            if decodes and self._depth:  # The drafts in flight may all be rejected.
                start = len(sequence.tokens) - 1
            self.pool.states.plan(sequence, seq, start, decodes)

    def _admit(self, decoders: int) -> None:
        """Admit waiting sequences while this step has rows for them and the pool has room."""
        if any(in_flight.flush for in_flight in self._in_flight):
            return
        pool = self.pool
        oldest = next(iter(self._prefilling.values()), None)
        oldest_remaining, position = (oldest.remaining_tokens, oldest.planned) if oldest else (0, 0)
        backlog = sum(sequence.remaining_tokens for sequence in self._prefilling.values())
        rows = self._prefill_budget.rows(decoders, position, backlog)
        running = self._running()
        headroom = sum(map(pool.headroom, running))
        under_way = {pool.key(s, len(s.cached_prefix), len(s.tokens)) for s in running}
        deferred = False
        for sequence in self._queue.candidates(pool.match):
            uncached = len(sequence.tokens) - pool.match(sequence)
            remaining_tokens = 0 if sequence.imports else uncached
            wanted = pool.key(sequence, sequence.hit, sequence.reusable)
            if wanted and wanted in under_way:
                deferred = True  # another sequence is computing its next page
                continue
            is_short = remaining_tokens * SHORT_PREFILL_RATIO <= oldest_remaining
            shares = is_short and backlog - oldest_remaining < rows // 2
            if backlog >= rows and remaining_tokens and not shares:
                return
            headroom += (growth := pool.headroom(sequence))
            alone = not (self._prefilling or self._decoding or self._importing)
            needed = pool.pages_needed(sequence) + (0 if alone else headroom)
            if needed > pool.available or (pool.states and not pool.states.admits(sequence)):
                self._pool_full = not deferred
                return
            self._allocate(sequence)
            if pool.windows:  # It takes its window pages later, so keep them for it.
                headroom += pool.headroom(sequence) - growth
            if not self._req_indices:
                return
            under_way.add(pool.key(sequence, sequence.hit, len(sequence.tokens)))
            backlog += remaining_tokens
            oldest_remaining = oldest_remaining or remaining_tokens

    def _prefill(self, in_flight: InFlightStep) -> None:
        """Share the rest of the step in order of admission. Up to half goes to short prefills."""
        pool = self.pool
        oldest, *others = sequences = list(self._prefilling.values())
        backlog = sum(sequence.remaining_tokens for sequence in sequences)
        position = max(sequence.planned for sequence in sequences)
        rows = self._prefill_budget.rows(in_flight.decoders, position, backlog)
        logit_rows = self._plan.logit_rows - self._plan.draft_rows - in_flight.decoders
        lengths = (other.remaining_tokens for other in others)
        short = sum(n for n in lengths if n * SHORT_PREFILL_RATIO <= oldest.remaining_tokens)
        for sequence in sequences:
            start = sequence.planned
            share = rows - min(short, rows // 2) if sequence is oldest else rows
            if pool.windows:
                share = min(share, pool.rows_with_pages(sequence))
            seq = sequence.plan_prefill(share, logit_rows)
            if seq is None:
                continue
            if not sequence.pages_sent:
                request, choice = sequence.request, sequence.choice
                new = NewSequence(seq.req_index, request, choice, sequence.output, start)
                new.checkpoint = pool.states.initial(sequence) if pool.states else None
                in_flight.step.new_sequences.append(new)
            seq.pages = pool.allocate(sequence, sequence.planned)
            in_flight.step.scheduled.append(seq)
            in_flight.sequences.append(sequence)
            in_flight.prefill_work += work_of(seq.rows, start)
            self._prefilled += seq.rows if sequence.remaining_tokens else seq.rows - 1
            rows -= seq.rows
            logit_rows -= seq.logit_rows
            if not sequence.remaining_tokens:
                self._decoding[sequence.id] = self._prefilling.pop(sequence.id)

    def _export(self, in_flight: InFlightStep) -> None:
        for sequence in self._exporting.values():
            buffers = self._transfers.plan_exports(sequence, self.pool, in_flight.step)
            if buffers:
                last = sequence.next_copy == len(sequence.copies)
                in_flight.exports.append((sequence, buffers, last))

    def _commit_exports(self, in_flight: InFlightStep) -> list[Update]:
        updates = []
        for sequence, buffers, last in in_flight.exports:
            if sequence.stopped:
                for staging_buffer in buffers:
                    self._transfers.staging_buffers.give(staging_buffer)
                continue
            counts = sequence.cached_tokens, sequence.preemptions
            finish = Finish("length") if last else None
            update = Update(sequence.id, [], [], [], *counts, finish, staging_buffers=buffers)
            updates.append(update)
            if last:
                self._stop(sequence)
        return updates

    def _allocate(self, sequence: Sequence) -> None:
        self._queue.admit(sequence)
        self.pool.acquire(sequence)
        sequence.req_index = self._first_req_index + self._req_indices.take()
        (self._importing if sequence.imports else self._prefilling)[sequence.id] = sequence
        if sequence.imports or sequence.exports:
            self._transfers.start(sequence)
        if sequence.exports:
            self._exporting[sequence.id] = sequence
        if not sequence.preemptions:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)

    def _stop(self, sequence: Sequence) -> None:
        sequence.stopped = True
        del self._sequences[sequence.id]
        if sequence.req_index == NO_REQ_INDEX:
            self._queue.remove(sequence)
        else:
            self._withdraw(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        """Plan no more runs for an admitted sequence."""
        for admitted in (self._importing, self._exporting, self._prefilling, self._decoding):
            admitted.pop(sequence.id, None)
        self._free_unless_in_flight(sequence)

    def _free_unless_in_flight(self, sequence: Sequence) -> None:
        if sequence.computed == sequence.planned:
            self.pool.release(sequence)
            self._req_indices.give(sequence.req_index - self._first_req_index)
            sequence.req_index = NO_REQ_INDEX
            self._pool_full = False
