"""Cache specs: what each layer of a program keeps from one step to the next."""

from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:  # The front end reads specs, and starts sooner without the ops.
    from ferrule.program.ops import Attention
    from ferrule.program.program import Program


class _KV(Struct, frozen=True, tag=True):
    layer: int
    heads: int
    key_dim: int
    value_dim: int  # 0 in a latent cache, whose values are the front of its keys

    @property
    def token_elements(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)


class FullKV(_KV, frozen=True):
    """The keys and values of every position."""


class IndexerKeys(FullKV, frozen=True):
    """The key by which an indexer scores each position. Every rank holds it."""


class CompressedKV(FullKV, frozen=True):
    """For each position, a piece of an entry that pools many tokens. Every rank holds it."""


class WindowKV(_KV, frozen=True):
    """The keys and values of the last `window` positions, a row's own included."""

    window: int


class RecurrentState(Struct, frozen=True, tag=True):
    """One fp32 state for a whole sequence: a scan's, or a convolution's last inputs."""

    layer: int
    elements: int


PagedSpec = FullKV | IndexerKeys | CompressedKV | WindowKV
CacheSpec = PagedSpec | RecurrentState


def cache_specs(program: "Program") -> list[CacheSpec]:
    """Each kind in program order. An op that keeps a new kind of cache adds its spec here."""
    states = (op.state for op in program.recurrences)
    recurrent = [RecurrentState(state.layer, state.planes * len(state.held)) for state in states]
    keys = [IndexerKeys(op.layer, 1, op.k.width, 0) for op in program.indexers if not op.ratio]
    entries = [CompressedKV(op.layer, 1, op.x.width // op.ratio, 0) for op in program.entry_stores]
    paged = dict.fromkeys(_kv_spec(op) for op in program.attentions if op.k)
    return [*paged, *keys, *entries, *recurrent]


def _kv_spec(op: "Attention") -> PagedSpec:
    shape = op.layer, op.kv_heads, op.q.head_dim, op.v.head_dim if op.v else 0
    return WindowKV(*shape, op.mask.size) if op.mask.size and not op.transient else FullKV(*shape)
