"""The Plan: every size and limit, fixed at start. Buffers and the scheduler both read it."""

from typing import Literal

from msgspec import Struct

from ferrule.config.mesh import Mesh
from ferrule.program.ops import Rows
from ferrule.protocol.footprint import Footprint

KvType = Literal["bfloat16", "float16", "float32", "fp8_e4m3"]
KV_ELEMENT_BYTES: dict[KvType, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8_e4m3": 1}


class KvLayout(Struct, frozen=True):
    """The shape of the cache. A page holds `page_size` slots of every layer."""

    layers: int
    heads: int
    key_dim: int
    value_dim: int  # 0 in a latent cache, whose values are the front of its keys
    element: KvType = "bfloat16"
    page_size: int = 16

    @property
    def token_bytes(self) -> int:
        width = self.heads * (self.key_dim + self.value_dim)
        return self.layers * width * KV_ELEMENT_BYTES[self.element]

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.token_bytes

    @property
    def native_stride(self) -> int:
        """From page to page on the native executor, which spreads them over the cache's sets."""
        return -(-self.page_bytes // 2048) * 2048 | 2048

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Vocab(Struct, frozen=True):
    """Ids below `config_size` can be read; only those below `tokenizer_size` are sampled."""

    config_size: int
    tokenizer_size: int


class Speculation(Struct, frozen=True):
    """The largest tree that a sequence may draft, and the drafter's memory."""

    depth: int
    top_k: int  # children of a node, and nodes of a level that get children
    nodes: int  # verified, without the root
    fixed: bool  # flags ask for that very tree; otherwise it is chosen step by step
    rows: int  # of the plan's step rows and logit rows, so many are for all the trees of a step
    knee: int  # until steps are measured: the rows that take as long as reading the weights
    kv: KvLayout | None = None  # a draft model's, in a pool with the same page numbers

    @property
    def slots(self) -> int:
        """A draft model needs one for each node that it expands, verified or not."""
        return max(self.nodes, (self.depth - 1) * self.top_k if self.kv else 0)


class Transfers(Struct, frozen=True):
    """Pages between servers pass through berths, in memory that the front end shares."""

    staging_buffers: int
    heads: int  # of all ranks together, as a berth holds them
    page_bytes: int  # with the kept states
    identity: dict[str, str] = {}  # what a peer must have in common


class Elastic(Struct, frozen=True):
    """The pool's pages are address space. The scheduler uses those of the extents it is granted."""

    extent_pages: int
    strides: list[int]  # of each region that has a part for each page: KV, a draft's, kept states
    usual_budget: int  # in bytes, for a memory pool that names no size
    pads: bool = False  # a step has padding rows, which read the first page and write past the last
    budget: int | None = None  # in bytes, of its memory pool at the start


class Plan(Struct, frozen=True):
    """Limits hold for each attention group, and memory for the rank that needs the most."""

    kv: KvLayout
    vocab: Vocab
    pages: int  # that the pool can address; always enough for one sequence of the full context
    context_length: int  # the most tokens in a sequence, prompt and output together
    max_running_requests: int  # the most sequences that run at once
    max_batch_tokens: int  # the most tokens that one step computes; at least `seats`
    max_prefill_tokens: int  # the most of those that go to prompts; at most `max_batch_tokens`
    logit_rows: int  # the most rows that get logits in a step; at least `seats`
    set_by: dict[str, str] = {}  # for each limit above, the flag or fact that bounds it
    memory_bytes: dict[str, int] = {}  # by part: weights, KV pool, activations, ...
    graph_rows: list[int] = []  # rising; a step runs in the smallest graph that holds it, if any
    split_slots: int = 0  # on the torch executor: attention's partial results, one for a head
    speculation: Speculation | None = None
    hidden_width: int = 0  # of the bf16 state that StoreHidden stores for each slot
    mesh: Mesh = Mesh()
    gathered_rows: int = 0  # the most that a rank takes in from all ranks at a time
    outbox_bytes: int = 0  # the most that a rank sends in one exchange
    inbox_bytes: int = 0  # and the most that it receives
    transfers: Transfers | None = None
    elastic: Elastic | None = None

    def extent(self, number: int) -> range:
        assert self.elastic
        size = self.elastic.extent_pages
        return range(number * size, min((number + 1) * size, self.pages))

    @property
    def padding_pages(self) -> list[range]:
        """These are committed for good, in every region."""
        pads = self.elastic and self.elastic.pads
        return [range(1), range(self.pages, self.pages + 1)] if pads else []

    def empty_footprint(self) -> Footprint:
        """What one group takes with no extent."""
        assert self.elastic
        footprint = Footprint(self.elastic.strides)
        for pages in self.padding_pages:
            footprint.add(pages)
        return footprint

    @property
    def floor_bytes(self) -> int:
        """What one group needs for one request of the full context."""
        assert self.elastic
        footprint, last = self.empty_footprint(), self.pages_per_sequence - 1
        footprint.add(range(self.extent(last // self.elastic.extent_pages).stop))
        return footprint.bytes

    def pages_within(self, budget_bytes: int) -> int:
        """The pages of one group that fit, if all groups of all replicas share these bytes."""
        assert self.elastic
        share = budget_bytes // (self.mesh.groups * self.mesh.replicas)
        pages = (share - self.empty_footprint().bytes) // sum(self.elastic.strides)
        return min(max(pages, self.pages_per_sequence), self.pages)

    @property
    def usable_pages(self) -> int:
        """The figure to report. `pages` leaves room for a memory pool that is enlarged later."""
        budget = self.elastic and self.elastic.budget
        return self.pages_within(budget) if budget else self.pages

    def rows(self, kind: Rows) -> int:
        sizes = {
            "step": self.max_batch_tokens,
            "logit": self.logit_rows,
            "gathered": self.gathered_rows,
        }
        return sizes[kind]

    @property
    def most_rows(self) -> int:
        """Of any op before the head."""
        return max(self.max_batch_tokens, self.gathered_rows)

    @property
    def draft_rows(self) -> int:
        return self.speculation.rows if self.speculation else 0

    @property
    def page_hidden_bytes(self) -> int:
        """Of the states that are kept for one page."""
        return 2 * self.hidden_width * self.kv.page_size

    @property
    def pages_per_sequence(self) -> int:
        return self.kv.pages_for(self.context_length)
