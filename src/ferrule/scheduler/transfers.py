"""The scheduler's part in transfers: which pages each step copies, and through which buffers."""

from bisect import bisect_left

from ferrule.protocol.messages import Finish, Update
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import PageCopy, StateCopy, Step
from ferrule.scheduler.free_list import FreeList
from ferrule.scheduler.pages import PagePool
from ferrule.scheduler.sequence import Sequence


class TransferScheduler:
    """All DP ranks share one. Its copies pin no page: the executor makes them in step order."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Those for exports. The front end hands out the ones for imports.
        self.staging_buffers = FreeList(plan.transfers.staging_buffers if plan.transfers else 0)
        self.imports: list[PageCopy] = []  # for the next step
        self.state_imports: list[StateCopy] = []
        self.notices: list[Update] = []
        self.freed: list[int] = []  # staging buffers of imports, for the front end to use again

    def start(self, sequence: Sequence) -> None:
        """Call at admission. An import then has all of its pages, so the peer may send."""
        sequence.copies = self._plan.transfer_order(sequence.prompt_length)
        if sequence.imports:
            sequence.next_copy = bisect_left(sequence.copies, (sequence.hit, 0))
            self.notices.append(Update(sequence.id, wants=sequence.next_copy))

    def plan_imports(self, sequence: Sequence, pool: PagePool, staging_buffers: list[int]) -> None:
        self._plan_copies(sequence, pool, staging_buffers, self.imports, self.state_imports)
        # The prompt's last token is computed here: its row gives the first token of the output.
        arrived = len(sequence.tokens) - 1
        if sequence.next_copy < len(sequence.copies):
            index, _ = sequence.copies[sequence.next_copy]
            arrived = min(arrived, index * self._plan.kv.page_size)
        sequence.computed = sequence.planned = arrived

    def plan_exports(self, sequence: Sequence, pool: PagePool, step: Step) -> list[int]:
        """Copy what is final once the sequence's planned rows have run. Gives the buffers."""
        ready = len(sequence.copies)
        if sequence.remaining_tokens:
            ready = bisect_left(sequence.copies, (sequence.planned // self._plan.kv.page_size, 0))
        count = min(ready - sequence.next_copy, len(self.staging_buffers))
        staging_buffers = [self.staging_buffers.take() for _ in range(count)]
        self._plan_copies(sequence, pool, staging_buffers, step.exports, step.state_exports)
        return staging_buffers

    def commit_export(self, sequence: Sequence, buffers: list[int], last: bool) -> Update | None:
        """Hand filled staging buffers to the front end, or free them if the sequence stopped."""
        if sequence.stopped:
            self.staging_buffers.give_all(buffers)
            return None
        counts = sequence.cached_tokens, sequence.preemptions
        finish = Finish("length") if last else None
        update = Update(sequence.id, [], b"", b"", *counts, finish, staging_buffers=buffers)
        update.restored = sequence.restored
        return update

    def _plan_copies(
        self,
        sequence: Sequence,
        pool: PagePool,
        staging_buffers: list[int],
        pages: list[PageCopy],
        states: list[StateCopy],
    ) -> None:
        plan = self._plan
        dp_rank = sequence.req_index // plan.max_running_requests
        for staging_buffer in staging_buffers:
            index, part = sequence.copies[sequence.next_copy]
            sequence.next_copy += 1
            if index < len(sequence.pages):
                page = pool.page(sequence, index, part)
                pages.append((dp_rank * plan.pages + page, part, staging_buffer))
                continue
            assert plan.states
            assert pool.states
            checkpoint = pool.states.held[sequence].transfer
            assert checkpoint is not None
            states.append((dp_rank * plan.states.checkpoints + checkpoint, part, staging_buffer))
