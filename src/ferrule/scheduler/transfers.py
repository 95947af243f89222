"""The scheduler's part in transfers: which pages each step takes from, or puts in, which berths."""

from ferrule.protocol.messages import Update
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Berthing
from ferrule.scheduler.pages import FreeList
from ferrule.scheduler.sequence import Sequence


class Dock:
    """All groups share one. Its copies pin no page: the executor makes them in the steps' order."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.berths = FreeList(plan.transfers.berths if plan.transfers else 0)  # for exports
        self.imports: list[Berthing] = []  # for the next step
        self.notices: list[Update] = []
        self.freed: list[int] = []  # berths of imports, for the front end to use again

    def ask(self, sequence: Sequence) -> None:
        """A sequence has pages for its whole prompt, so the KV may come."""
        sequence.next_page = len(sequence.path)
        self.notices.append(Update(sequence.id, wants=sequence.next_page))

    def unload(self, sequence: Sequence, berths: list[int]) -> None:
        self.imports += self._next_pages(sequence, berths)
        # The prompt's last token is computed here: its row gives the first token of the output.
        arrived = min(sequence.next_page * self._plan.kv.page_size, len(sequence.tokens) - 1)
        sequence.computed = sequence.planned = arrived

    def load(self, sequence: Sequence) -> list[Berthing]:
        """The pages that will be full, or final, once the sequence's planned rows have run."""
        kv = self._plan.kv
        ready = sequence.planned // kv.page_size if sequence.gap else kv.pages_for(sequence.planned)
        count = min(ready - sequence.next_page, len(self.berths))
        return self._next_pages(sequence, [self.berths.take() for _ in range(count)])

    def _next_pages(self, sequence: Sequence, berths: list[int]) -> list[Berthing]:
        offset = sequence.seat // self._plan.seats * self._plan.pages
        pages = sequence.pages[sequence.next_page : sequence.next_page + len(berths)]
        sequence.next_page += len(berths)
        return [(offset + page, berth) for page, berth in zip(pages, berths, strict=True)]
