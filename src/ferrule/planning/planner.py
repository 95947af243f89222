"""Makes the Plan. A pure function: it needs no weights, and not the machine itself."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ferrule.config.mesh import mesh_of
from ferrule.config.settings import Settings
from ferrule.memory.registry import ENLARGE_POOL
from ferrule.planning import gpu
from ferrule.planning.adapters import ADAPTERS_SET_BY, adapter_bytes, plan_adapters
from ferrule.planning.caches import cache_groups, on_rank, one_group, state_specs
from ferrule.planning.captures import with_captures
from ferrule.planning.indexer import most_scores
from ferrule.planning.placement import place
from ferrule.planning.ranks import BOXES, box_bytes, check_layout, rank_rows, sums_in_rings
from ferrule.planning.states import replay_bytes, with_states
from ferrule.planning.steps import step_limits
from ferrule.planning.tiers import DRAFT_MARK_BYTES, host_cache_memory, least_tiers, with_host_cache
from ferrule.planning.vision import PlannedTower
from ferrule.program.program import Program
from ferrule.protocol.footprint import CHUNK_BYTES
from ferrule.protocol.plan import (
    KV_ELEMENT_BYTES,
    CacheGroup,
    Elastic,
    KvLayout,
    KvType,
    Plan,
    Pooling,
    StatePool,
    Transfers,
    Vocab,
)
from ferrule.utils.errors import StartError
from ferrule.weights.schemes import FLOAT, Scheme
from ferrule.weights.sizes import weight_bytes

MIB = 2**20
LEAST_CONTEXT = 256
LEAST_STAGING_BUFFERS = 64
PROCESS_BYTES = 192 * MIB  # two interpreters and the tokenizer
LEAST_FRONT_END_BYTES, MOST_FRONT_END_BYTES = 64 * MIB, 1024 * MIB  # unless the flag is given
# A model with no attention has empty pages, which still cost their radix nodes about this much.
NODE_BYTES = 1024
MOST_PAGES = 2**26  # that the batch builder takes


@dataclass(frozen=True)
class Hardware:
    memory_bytes: int  # free for each rank, before anything is loaded
    executor: Literal["native", "torch"] = "native"
    on_gpu: bool = False  # the memory is a GPU's, and no other program is expected to want it
    pool_bytes: int | None = None  # the size of --memory-pool, if that has members already
    host_bytes: int | None = None  # free on a GPU's host, if that is known

    def shared_by(self, ranks: int) -> "Hardware":
        """What each of a host's ranks can count on."""
        memory_bytes = self.memory_bytes // (1 if self.on_gpu else ranks)
        return Hardware(memory_bytes, self.executor, self.on_gpu, self.pool_bytes, self.host_bytes)


class DoesNotFit(StartError):
    """Holds the plan with the least KV that would do, which is still too large."""

    def __init__(self, message: str, plan: Plan) -> None:
        super().__init__(message)
        self.plan = plan


class _PlacedModel(NamedTuple):
    """The target, or its draft."""

    whole: Program
    scheme: Scheme
    placed: Program  # on rank 0, which holds the most
    kv: KvLayout


def make_plan(
    program: Program,
    settings: Settings,
    hardware: Hardware,
    tokenizer_size: int | None = None,
    scheme: Scheme = FLOAT,
    draft: tuple[Program, Scheme] | None = None,
    tower: PlannedTower | None = None,
) -> Plan:
    """Raises StartError: DoesNotFit, if the memory is the obstacle."""
    if settings.speculative_algorithm == "AUTO" and hardware.executor == "torch":
        settings = replace(settings, speculative_algorithm="NONE")  # A tree would change its bits.
    if program.pooling:
        settings = replace(settings, speculative_algorithm="NONE")
    vocab, mesh = _vocab(program, tokenizer_size), mesh_of(settings)
    wholes = [(program, scheme), *([draft] if draft else [])]
    check_layout([whole for whole, _ in wholes], settings)
    models: list[_PlacedModel] = []
    context, _ = _context(program, settings)
    for whole, form in wholes:
        placed = place(whole, mesh, 0)
        groups = one_group(whole) if models else cache_groups(whole, context, bool(draft))
        kv = _kv_layout(whole, groups, settings, hardware)
        models.append(_PlacedModel(whole, form, placed, on_rank(kv, placed)))

    plan = _without_pool(models, vocab, settings, hardware)
    plan = replace(plan, memory_bytes=_memory_beside_pool(plan, models, settings, hardware))
    plan = with_captures(plan, program)
    if tower:
        memory, set_by = tower.memory_bytes, plan.set_by | {"image_tokens": tower.set_by}
        plan = replace(plan, memory_bytes=plan.memory_bytes | memory)
        plan = replace(plan, vision=tower.vision, set_by=set_by)
    plan = _with_front_end(plan, models, settings, hardware)
    if specs := state_specs(models[0].placed):
        plan = with_states(plan, specs, settings, _state_room(plan, models, settings, hardware))
    plan = _with_pool(plan, models, settings, hardware)
    return _with_host_cache(plan, settings, hardware) if plan.tiers else plan


def keeps_limits(drafted: Plan, alone: Plan) -> bool:
    """Whether the plan with a draft model serves all that the model alone would."""
    limits = ["context_length", "max_running_requests", "max_prefill_tokens", "front_end_bytes"]
    if alone.set_by["pages"] == "--max-total-tokens":
        limits.append("pages")
    return all(getattr(drafted, name) >= getattr(alone, name) for name in limits)


def draft_plan(plan: Plan, draft: Program) -> Plan:
    """A draft model has the target's req_indices, rows and page numbers."""
    kv, size = plan.speculation and plan.speculation.kv, draft.inputs["token_ids"].size
    assert kv
    return replace(plan, kv=kv, vocab=Vocab(size, size), states=None, vision=None, adapters=None)


def rank_plan(plan: Plan, placed: Program) -> Plan:
    """The plan counts rank 0's KV heads and recurrent state. Another rank may have less."""
    states = plan.states and replace(plan.states, specs=state_specs(placed))
    return replace(plan, kv=on_rank(plan.kv, placed), states=states)


def _without_pool(
    models: list[_PlacedModel], vocab: Vocab, settings: Settings, hardware: Hardware
) -> Plan:
    """The limits that do not depend on the pool's size, and the context that is asked for."""
    target, mesh, on_torch = models[0], mesh_of(settings), hardware.executor == "torch"
    has_experts = any(model.whole.experts for model in models)
    gpu_bytes = hardware.memory_bytes * hardware.on_gpu
    draft_kv = models[1].kv if len(models) > 1 else None
    context, context_set_by = _context(target.whole, settings)
    mode, is_whole = target.whole.pooling, target.whole.runs_whole_sequences
    if mode and not settings.context_length:
        context_set_by = "the checkpoint's files"
    span = context if is_whole else target.whole.longest_span
    limits = step_limits(settings, mesh, gpu_bytes, has_experts, draft_kv, span, bool(mode))
    limits.set_by["context_length"] = context_set_by
    limits.set_by["max_span_tokens"] = context_set_by if is_whole else "config.json"
    gathers = any(b.rows == "gathered" for model in models for b in model.placed.buffers)
    plan = Plan(
        target.kv,
        vocab,
        pages=0,
        context_length=context,
        hidden_width=target.whole.hidden_width,
        mesh=mesh,
        gathered_rows=gathers * mesh.ranks * rank_rows(mesh, limits.max_batch_tokens),
        pooling=Pooling(mode, target.whole.head.width, is_whole) if mode else None,
        **limits._asdict(),
    )
    if room := plan_adapters(settings):
        plan = replace(plan, adapters=room, set_by=plan.set_by | ADAPTERS_SET_BY)
    element_bytes = KV_ELEMENT_BYTES[target.whole.dtype] if on_torch else 4
    rings = sums_in_rings(settings, hardware.on_gpu)
    outbox, inbox = box_bytes([model.placed for model in models], plan, element_bytes, rings)
    plan = replace(plan, outbox_bytes=outbox, inbox_bytes=inbox)
    if on_torch:
        graph_rows = gpu.graph_rows(plan, settings, hardware.on_gpu)
        set_by = plan.set_by | {"graph_rows": "--cuda-graph-max-bs"}
        plan = replace(plan, graph_rows=graph_rows, split_slots=gpu.SPLIT_SLOTS, set_by=set_by)
    if settings.disaggregation_mode != "null":
        plan = replace(plan, transfers=_transfers(plan, target.whole))
    if settings.enable_hierarchical_cache and not is_whole:
        draft_bytes = on_rank(draft_kv, models[1].whole).page_bytes if draft_kv else 0
        draft_bytes += DRAFT_MARK_BYTES if draft_kv else 0
        layout = _transfers(plan, target.whole, draft_bytes)
        plan = replace(plan, tiers=least_tiers(plan, layout, draft_bytes, settings))
    return plan


def _memory_beside_pool(
    plan: Plan, models: list[_PlacedModel], settings: Settings, hardware: Hardware
) -> dict[str, int]:
    mesh, on_torch = plan.mesh, hardware.executor == "torch"
    activation_bytes = gpu.activation_bytes if on_torch else _native_activation_bytes
    memory = {
        # Rank 1's shards may cut more quantization blocks, and so hold more scales.
        "weights": max(
            sum(weight_bytes(place(model.whole, mesh, rank), model.scheme) for model in models)
            for rank in range(min(2, mesh.ranks))
        ),
        "activations": sum(activation_bytes(model.placed, plan) for model in models),
        "processes": gpu.LIBRARY_BYTES if hardware.on_gpu else PROCESS_BYTES,
    }
    if plan.adapters:
        memory["adapters"] = adapter_bytes(models[0].placed, plan, on_torch, hardware.on_gpu)
    if kept_bytes := replay_bytes(models[0].placed, plan):
        memory["replay"] = kept_bytes
    if scores := sum(most_scores(model.placed, plan) for model in models):
        memory["indexer_scores"] = 4 * scores
    if mesh.ranks > 1:
        # In shared memory, a rank reads the others' outboxes.
        inbox_bytes = plan.inbox_bytes * (on_torch or mesh.hosts > 1)
        memory["exchange"] = BOXES * (plan.outbox_bytes + inbox_bytes)
        if hardware.on_gpu:
            memory["exchange"] += gpu.collective_bytes(models[0].whole, mesh)
    if on_torch:
        memory["seats"] = len(models) * gpu.sequence_state_bytes(plan)
        memory["workspace"] = sum(
            gpu.workspace_bytes(model.placed, model.kv, plan, settings) for model in models
        )
        graph_sets = len(models) + (1 if plan.adapters else 0)  # Adapters need their own.
        memory["graphs"] = graph_sets * gpu.GRAPH_BYTES * len(plan.graph_rows)
    if transfers := plan.transfers:
        memory["transfers"] = (
            transfers.staging_buffers * transfers.page_bytes * (not hardware.on_gpu)
        )
    return memory | host_cache_memory(plan, hardware.on_gpu)


def _with_front_end(
    plan: Plan, models: list[_PlacedModel], settings: Settings, hardware: Hardware
) -> Plan:
    """Requests get up to an eighth of the memory that a sequence of the full context leaves."""
    ranks = 1 if hardware.on_gpu else plan.mesh.share_of_host(0)[1]
    kv_bytes = plan.pages_to_run(plan.context_length) * _page_bytes(plan, models)
    spare = hardware.memory_bytes - sum(plan.memory_bytes.values()) - kv_bytes * 100 // 90
    # A power of two, so that it does not follow every change in the free memory.
    size = 1 << max(LEAST_FRONT_END_BYTES, spare * ranks // 8).bit_length() - 1
    set_by = "the free memory"
    if size >= MOST_FRONT_END_BYTES or hardware.on_gpu:
        size, set_by = MOST_FRONT_END_BYTES, "the default"
    if settings.front_end_memory:
        size, set_by = settings.front_end_memory, "--front-end-memory"
    memory = plan.memory_bytes | ({} if hardware.on_gpu else {"front_end": size // ranks})
    reasons = plan.set_by | {"front_end_bytes": set_by}
    return replace(plan, front_end_bytes=size, memory_bytes=memory, set_by=reasons)


def _page_bytes(plan: Plan, models: list[_PlacedModel]) -> int:
    return sum(model.kv.page_bytes for model in models) + plan.page_hidden_bytes or NODE_BYTES


def _state_room(
    plan: Plan, models: list[_PlacedModel], settings: Settings, hardware: Hardware
) -> int:
    """The bytes that make recurrent state --mamba-full-memory-ratio times as large as the KV."""
    ratio, memory = settings.mamba_full_memory_ratio, plan.memory_bytes
    free = hardware.memory_bytes - sum(memory.values())
    # As in _pages, the KV gets this share of what the states leave.
    share = 0.98 if hardware.on_gpu else 0.9 if settings.mem_fraction_static else 0.5
    rooms = [free * ratio * share / (1 + ratio * share)]
    if fraction := settings.mem_fraction_static:
        rooms.append((fraction * hardware.memory_bytes - memory["weights"]) * ratio / (1 + ratio))
    if settings.memory_pool:  # States are never given back, so leave room for its other members.
        rooms.append(rooms[0] / 4)
        if budget := hardware.pool_bytes or settings.memory_pool_size:
            ranks = plan.mesh.groups if hardware.on_gpu else plan.mesh.ranks
            rooms.append(budget / (ranks * plan.mesh.replicas) * ratio / (1 + ratio) / 2)
    if settings.context_length:
        pages = plan.pages_to_run(plan.context_length) + 2
        rooms.append(free - pages * _page_bytes(plan, models) / 0.9)
    return int(min(rooms))


def _with_pool(
    plan: Plan, models: list[_PlacedModel], settings: Settings, hardware: Hardware
) -> Plan:
    """Gives the memory that is left to pages. One sequence must fit, so few shorten the context."""
    kv, context, set_by = plan.kv, plan.context_length, dict(plan.set_by)
    page_bytes = _page_bytes(plan, models)
    pages, bound = _pages(plan, page_bytes, settings, hardware)
    tokens, set_by["pages"] = _longest_sequence(plan, pages, settings), bound
    least = _least_context(kv, settings, bound, tokens, context)
    if tokens < context:
        context, set_by["context_length"] = max(tokens, least), bound
    if tokens < least:
        pages = plan.pages_to_run(least)
        reason = "--context-length" if settings.context_length else "the shortest useful context"
        set_by["pages"] = set_by["context_length"] = reason
    memory = plan.memory_bytes | {"kv": pages * page_bytes}
    plan = replace(plan, pages=pages, context_length=context, set_by=set_by, memory_bytes=memory)
    # On a GPU a pool that nobody shares gains nothing from extents, and is allocated whole.
    if settings.memory_pool and not kv.page_bytes:
        raise StartError("--memory-pool shares KV pages, and this model has none; leave it out.")
    fixed = settings.disable_elastic_memory or hardware.on_gpu or not kv.page_bytes
    if settings.memory_pool or not fixed:
        plan = replace(plan, elastic=_elastic(plan, models, hardware, bool(settings.memory_pool)))
    if tokens < least:
        raise DoesNotFit(_shortfall(plan, hardware, bound, tokens), plan)
    return _within_budget(plan, page_bytes, settings, hardware) if settings.memory_pool else plan


def _with_host_cache(plan: Plan, settings: Settings, hardware: Hardware) -> Plan:
    if hardware.on_gpu:
        left = hardware.host_bytes and hardware.host_bytes // plan.mesh.replicas
    else:
        taken = sum(plan.memory_bytes.values()) - plan.memory_bytes["host_cache"]
        left = (hardware.memory_bytes - taken) * len(plan.mesh.host(0))
    plan = with_host_cache(plan, settings, left)
    return replace(plan, memory_bytes=plan.memory_bytes | host_cache_memory(plan, hardware.on_gpu))


def _longest_sequence(plan: Plan, pages: int, settings: Settings) -> int:
    """In whole pages of tokens, up to the context."""
    size = plan.kv.page_size
    most = min(plan.pages_per_sequence, (settings.max_total_tokens or 2**62) // size)
    lengths = range(size, (most + 1) * size, size)
    return size * bisect_right(lengths, pages, key=plan.pages_to_run)


def _within_budget(plan: Plan, page_bytes: int, settings: Settings, hardware: Hardware) -> Plan:
    """Counts only the KV that the memory pool has room for."""
    assert plan.elastic
    budget = hardware.pool_bytes or settings.memory_pool_size or plan.elastic.usual_budget
    if (floors := plan.floor_bytes * plan.mesh.groups * plan.mesh.replicas) > budget:
        states = " and its recurrent states (see --max-mamba-cache-size)" if plan.states else ""
        raise StartError(
            f"The memory pool has {budget / 1e6:,.0f} MB, and one request of each of its members "
            f"needs at least {floors / 1e6:,.0f} MB, for this model's {plan.context_length:,} "
            f"tokens{states}. {ENLARGE_POOL}"
        )
    plan = replace(plan, elastic=replace(plan.elastic, budget=budget))
    if plan.usable_pages == plan.pages:
        return plan
    asked = budget == settings.memory_pool_size
    return replace(
        plan,
        memory_bytes=plan.memory_bytes | {"kv": plan.usable_pages * page_bytes},
        set_by=plan.set_by | {"pages": "--memory-pool-size" if asked else "the memory pool"},
    )


def _transfers(plan: Plan, whole: Program, draft_bytes: int = 0) -> Transfers:
    """Stage two prefill chunks: one fills while the other is sent."""
    kv = on_rank(plan.kv, whole)
    chunk_pages = plan.mesh.groups * len(kv.groups) * kv.pages_for(plan.max_prefill_tokens)
    page_bytes = kv.page_bytes + plan.page_hidden_bytes + draft_bytes or MIB
    state_bytes = StatePool(state_specs(whole), 0).entry_bytes
    return Transfers(
        max(LEAST_STAGING_BUFFERS, 2 * chunk_pages),
        page_bytes,
        state_parts=-(-state_bytes // page_bytes),
        state_bytes=state_bytes,
        empty_pages=not (kv.page_bytes or plan.page_hidden_bytes or draft_bytes),
    )


def _elastic(plan: Plan, models: list[_PlacedModel], hardware: Hardware, shared: bool) -> Elastic:
    """A budget counts one GPU, or all of a CPU's ranks."""
    size, strides, native = plan.mesh.group_size, [], hardware.executor == "native"
    for rank in range(1 if hardware.on_gpu else size):
        for model in models:
            kv = on_rank(model.kv, place(model.whole, plan.mesh, rank)) if rank else model.kv
            strides.append(kv.native_stride if native else kv.page_bytes)
        strides += [plan.page_hidden_bytes] if plan.hidden_width else []
    states = plan.memory_bytes.get("states", 0) if shared else 0
    cache_bytes = plan.memory_bytes["kv"] + states
    spare = hardware.memory_bytes - sum(plan.memory_bytes.values()) + cache_bytes
    ranks = plan.mesh.ranks * plan.mesh.replicas
    budget = cache_bytes if hardware.on_gpu else spare * ranks // 2
    extent_pages, states = (
        max(1, CHUNK_BYTES // strides[0]),
        states * (1 if hardware.on_gpu else size),
    )
    return Elastic(extent_pages, strides, budget, pads=not native, state_bytes=states)


def _vocab(program: Program, tokenizer_size: int | None) -> Vocab:
    size = program.inputs["token_ids"].size
    # Added tokens may lack an embedding row, as Gemma 3 1B's image token does. They are never
    # sampled, and the front end refuses a prompt that holds one.
    return Vocab(size, min(tokenizer_size or size, size))


def _kv_layout(
    whole: Program, groups: tuple[CacheGroup, ...], settings: Settings, hardware: Hardware
) -> KvLayout:
    # A GPU's matrix units need keys of the queries' type.
    element: KvType = whole.dtype if hardware.executor == "torch" else "bfloat16"
    if settings.kv_cache_dtype != "auto":
        element = settings.kv_cache_dtype
    return KvLayout(groups, element)


def _native_activation_bytes(program: Program, plan: Plan) -> int:
    """The program's buffers in fp32, and the packed copy of the widest input to a product."""
    values = sum(b.width * plan.rows(b.rows) for b in program.buffers)
    return 4 * (values + gpu.widest_input(program) * plan.most_rows)


def _context(program: Program, settings: Settings) -> tuple[int, str]:
    if settings.context_length is None:
        return program.context_length, "config.json"
    if settings.context_length > program.context_length:
        raise StartError(
            f"--context-length {settings.context_length} is past the model's "
            f"{program.context_length}; to go further, raise max_position_embeddings or set "
            "rope_scaling with --json-model-override-args."
        )
    return settings.context_length, "--context-length"


def _pages(plan: Plan, page_bytes: int, settings: Settings, hardware: Hardware) -> tuple[int, str]:
    """The tightest bound on the pool, and what sets it."""
    memory = plan.memory_bytes
    spare = (hardware.memory_bytes - sum(memory.values())) // page_bytes
    bounds = [(spare * (98 if hardware.on_gpu else 90) // 100, "the free memory")]
    if plan.states and not plan.kv.page_bytes:  # A page then serves only to find a checkpoint.
        prefixes = plan.max_running_requests + plan.states.checkpoints
        bounds.append((min(prefixes * plan.pages_per_sequence, MOST_PAGES), "the checkpoints"))
    if plan.pooling and plan.pooling.whole:  # Two steps overlap, and a third is being admitted.
        pages = 3 * plan.kv.pages_for(plan.max_batch_tokens) + plan.max_running_requests
        bounds.append((pages * len(plan.caches), "the steps in flight"))
    if settings.max_total_tokens:
        pages = settings.max_total_tokens // plan.kv.page_size * len(plan.caches)
        bounds.append((pages, "--max-total-tokens"))
    if fraction := settings.mem_fraction_static:
        share = int(fraction * hardware.memory_bytes) - memory["weights"] - memory.get("states", 0)
        bounds.append((share // page_bytes, "--mem-fraction-static"))
    elif not (settings.max_total_tokens or hardware.on_gpu or settings.memory_pool):
        # The cache grows into its whole pool in time, and other programs share this memory.
        least = plan.pages_to_run(plan.context_length)
        bounds.append((max(spare // 2, least), "half of the free memory"))
    return min(bounds)


def _least_context(kv: KvLayout, settings: Settings, bound: str, tokens: int, context: int) -> int:
    if bound != "--max-total-tokens":
        return settings.context_length or min(context, LEAST_CONTEXT)
    if not tokens:
        raise StartError(f"--max-total-tokens must be at least one page, {kv.page_size}.")
    return 1


def _shortfall(plan: Plan, hardware: Hardware, bound: str, tokens: int) -> str:
    memory = plan.memory_bytes
    if memory.get("host_cache", 0) > hardware.memory_bytes // 4:
        advice = "lower --hicache-size"
    elif tokens >= LEAST_CONTEXT:
        advice = f"use --context-length {tokens}"
    elif bound == "--mem-fraction-static":
        advice = "raise --mem-fraction-static or leave it out"
    elif memory.get("adapters", 0) > memory["activations"]:
        advice = "lower --max-lora-rank, --max-host-loras or --max-device-loras"
    elif memory["weights"] + memory["processes"] < hardware.memory_bytes * 0.9:
        advice = "lower --chunked-prefill-size and --max-running-requests"
    else:
        advice = "free some, or use a smaller model"
    names = {"kv": f"the KV of {plan.context_length:,} tokens"}
    needs = ", ".join(f"{n / MIB:,.0f} MiB for {names.get(p, p)}" for p, n in memory.items())
    return (
        f"Too little memory: {hardware.memory_bytes / MIB:,.0f} MiB are free, "
        f"and the model needs {needs}; {advice}."
    )
