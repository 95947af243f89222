"""Packs a program's layers into cache groups, whose pages are about equal and share one pool."""

from collections import defaultdict

from msgspec.structs import replace

from ferrule.planning.placement import share_heads
from ferrule.program.cache import PagedSpec, RecurrentState, WindowKV, cache_specs
from ferrule.program.ops import Program
from ferrule.protocol.plan import CacheGroup, KvLayout

# The share of a lifetime's pages that may stay empty. Less would give Gemma 3 1B (4 full and 22
# window layers) 13 page tables in place of 7.
MOST_PADDING = 0.1


def paged_specs(program: Program) -> list[PagedSpec]:
    return [spec for spec in cache_specs(program) if not isinstance(spec, RecurrentState)]


def state_specs(program: Program) -> tuple[RecurrentState, ...]:
    return tuple(spec for spec in cache_specs(program) if isinstance(spec, RecurrentState))


def one_group(whole: Program) -> tuple[CacheGroup, ...]:
    """Every layer keeps every position, so a window only masks."""
    return (CacheGroup(tuple(paged_specs(whole))),)


def cache_groups(
    whole: Program, context_length: int, has_draft: bool = False
) -> tuple[CacheGroup, ...]:
    """The fewest groups that waste little, full ones first. `whole` is not placed on a rank."""
    by_window = defaultdict[int, list[PagedSpec]](list)
    for spec in paged_specs(whole):
        window = spec.window if isinstance(spec, WindowKV) else 0
        by_window[window if window < context_length else 0].append(spec)
    # A draft model's KV and the stored hidden states use the page numbers of a full group.
    needs_full = has_draft or whole.hidden_width
    if not by_window or (needs_full and 0 not in by_window):
        return one_group(whole)
    widths = {w: max(spec.token_elements for spec in specs) for w, specs in by_window.items()}

    def padding(capacity: int) -> float:
        return max(
            -(-len(specs) // (capacity // widths[w])) * capacity / (len(specs) * widths[w]) - 1
            for w, specs in by_window.items()
        )

    sizes = {widths[w] * (n + 1) for w, specs in by_window.items() for n in range(len(specs))}
    capacities = [size for size in sorted(sizes, reverse=True) if size >= max(widths.values())]
    capacity = min(capacities, key=lambda size: max(round(padding(size), 6), MOST_PADDING))
    return tuple(
        CacheGroup(tuple(specs[first : first + capacity // widths[window]]), window)
        for window, specs in sorted(by_window.items())
        for first in range(0, len(specs), capacity // widths[window])
    )


def page_shares(whole: KvLayout, ranks: int) -> list[list[list[slice]]]:
    """By rank, cache group and layer: where the rank's KV heads lie in a whole page's bytes."""
    places = whole.places

    def share(spec: PagedSpec, rank: int) -> slice:
        _, own = share_heads(spec.heads, spec.heads, ranks, rank)
        start, head = (
            places[spec.layer].offset,
            whole.page_size * whole.bytes_of(spec) // spec.heads,
        )
        return slice(start + own.start * head, start + own.stop * head)

    return [[[share(s, rank) for s in g.specs] for g in whole.groups] for rank in range(ranks)]


def on_rank(kv: KvLayout, placed: Program) -> KvLayout:
    """The same groups, with the heads that one rank holds."""
    own = {spec.layer: spec for spec in paged_specs(placed)}
    groups = (replace(g, specs=tuple(own[spec.layer] for spec in g.specs)) for g in kv.groups)
    return replace(kv, groups=tuple(groups))
