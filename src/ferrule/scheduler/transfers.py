"""The scheduler's part in transfers: which pages each step copies, and through which buffers."""

from ferrule.protocol.messages import Update
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import PageCopy
from ferrule.scheduler.pages import FreeList
from ferrule.scheduler.sequence import Sequence


class TransferScheduler:
    """All groups share one. Its copies pin no page: the executor makes them in the steps' order."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.staging_buffers = FreeList(
            plan.transfers.staging_buffers if plan.transfers else 0
        )  # for exports
        self.imports: list[PageCopy] = []  # for the next step
        self.notices: list[Update] = []
        self.freed: list[int] = []  # staging buffers of imports, for the front end to use again

    def ask(self, sequence: Sequence) -> None:
        """A sequence has pages for its whole prompt, so the KV may come."""
        sequence.next_page = len(sequence.cached_prefix)
        self.notices.append(Update(sequence.id, wants=sequence.next_page))

    def unload(self, sequence: Sequence, staging_buffers: list[int]) -> None:
        self.imports += self._next_pages(sequence, staging_buffers)
        # The prompt's last token is computed here: its row gives the first token of the output.
        arrived = min(sequence.next_page * self._plan.kv.page_size, len(sequence.tokens) - 1)
        sequence.computed = sequence.planned = arrived

    def load(self, sequence: Sequence) -> list[PageCopy]:
        """The pages that will be full, or final, once the sequence's planned rows have run."""
        kv = self._plan.kv
        ready = (
            sequence.planned // kv.page_size
            if sequence.remaining_tokens
            else kv.pages_for(sequence.planned)
        )
        count = min(ready - sequence.next_page, len(self.staging_buffers))
        return self._next_pages(sequence, [self.staging_buffers.take() for _ in range(count)])

    def _next_pages(self, sequence: Sequence, staging_buffers: list[int]) -> list[PageCopy]:
        offset = sequence.req_index // self._plan.max_running_requests * self._plan.pages
        pages = sequence.pages[sequence.next_page : sequence.next_page + len(staging_buffers)]
        sequence.next_page += len(staging_buffers)
        return [
            (offset + page, staging_buffer)
            for page, staging_buffer in zip(pages, staging_buffers, strict=True)
        ]
