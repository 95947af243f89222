"""Makes the Plan. A pure function: it needs no weights, and not the machine itself."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ferrule.core.errors import StartError
from ferrule.core.footprint import CHUNK_BYTES
from ferrule.core.mesh import mesh_of
from ferrule.core.plan import KV_ELEMENT_BYTES, Elastic, KvLayout, KvType, Plan, Transfers, Vocab
from ferrule.core.program import Linear, Program, Rows
from ferrule.core.settings import Settings
from ferrule.planning import gpu
from ferrule.planning.placement import place, share_heads
from ferrule.planning.ranks import BOXES, box_bytes, check_layout, rank_rows
from ferrule.planning.steps import step_limits
from ferrule.weights.schemes import FLOAT, Scheme
from ferrule.weights.sizes import weight_bytes

MIB = 2**20
LEAST_CONTEXT = 256
LEAST_BERTHS = 64
# Two interpreters, the tokenizer, and the requests that wait.
PROCESS_BYTES = 256 * MIB


@dataclass(frozen=True)
class Hardware:
    memory_bytes: int  # free for each rank, before anything is loaded
    executor: Literal["native", "torch"] = "native"
    on_gpu: bool = False  # the memory is a GPU's, and no other program is expected to want it

    def shared_by(self, ranks: int) -> "Hardware":
        """What each of a host's ranks can count on."""
        memory_bytes = self.memory_bytes // (1 if self.on_gpu else ranks)
        return Hardware(memory_bytes, self.executor, self.on_gpu)


class DoesNotFit(StartError):
    """Holds the plan with the least KV that would do, which is still too large."""

    def __init__(self, message: str, plan: Plan) -> None:
        super().__init__(message)
        self.plan = plan


def make_plan(
    program: Program,
    settings: Settings,
    hardware: Hardware,
    tokenizer_size: int | None = None,
    scheme: Scheme = FLOAT,
    draft: tuple[Program, Scheme] | None = None,
) -> Plan:
    """Raises StartError: DoesNotFit, if the memory is the obstacle."""
    vocab, mesh = _vocab(program, tokenizer_size), mesh_of(settings)
    wholes = [(program, scheme), *([draft] if draft else [])]
    check_layout([model for model, _ in wholes], settings)
    models = [(place(model, mesh, 0), form) for model, form in wholes]
    layouts = [_kv_layout(model, settings, hardware) for model, _ in models]
    kv, draft_kv = layouts[0], layouts[1] if draft else None
    has_experts = any(model.experts for model, _ in wholes)
    gpu_bytes = hardware.memory_bytes * hardware.on_gpu
    limits = step_limits(settings, mesh, gpu_bytes, has_experts, draft_kv)
    seats, step_rows, prefill_rows, logit_rows, trees, set_by = limits
    gathers = any(buffer.rows == "gathered" for model, _ in models for buffer in model.buffers)
    gathered_rows = gathers * mesh.ranks * rank_rows(mesh, step_rows)
    rows: dict[Rows, int] = {"step": step_rows, "logit": logit_rows, "gathered": gathered_rows}
    state_bytes = 2 * program.state_width * kv.page_size
    page_bytes = sum(layout.page_bytes for layout in layouts) + state_bytes

    memory = {
        # Rank 1's shards may cut more quantization blocks, and so hold more scales.
        "weights": max(
            sum(weight_bytes(place(model, mesh, rank), form) for model, form in wholes)
            for rank in range(min(2, mesh.ranks))
        ),
        "activations": sum(_activation_bytes(model, rows) for model, _ in models),
        "processes": PROCESS_BYTES,
    }
    on_torch = hardware.executor == "torch"
    element_bytes = KV_ELEMENT_BYTES[program.dtype] if on_torch else 4
    rings = hardware.on_gpu and not settings.enable_deterministic_inference
    outbox, inbox = box_bytes([model for model, _ in models], mesh, rows, element_bytes, rings)
    if mesh.ranks > 1:  # In shared memory, a rank reads the others' outboxes.
        memory["exchange"] = BOXES * (outbox + inbox * (on_torch or mesh.hosts > 1))
    context, set_by["context_length"] = _context(program, settings)
    graph_rows, split_slots = [], 0
    if on_torch:
        graph_rows = gpu.graph_rows(settings, hardware.on_gpu, seats, step_rows)
        split_slots, set_by["graph_rows"] = gpu.SPLIT_SLOTS, "--cuda-graph-max-bs"
        memory["activations"] = sum(gpu.activation_bytes(model, rows) for model, _ in models)
        memory["seats"] = len(models) * gpu.seat_bytes(seats, vocab, kv.pages_for(context))
        memory["workspace"] = sum(
            gpu.workspace_bytes(model, settings, layout, rows)
            for (model, _), layout in zip(models, layouts, strict=True)
        )
        memory["graphs"] = gpu.GRAPH_BYTES * len(graph_rows)
    transfers = None
    if settings.disaggregation_mode != "null":  # Room for one chunk, while the last is on its way.
        berths = max(LEAST_BERTHS, 2 * mesh.groups * kv.pages_for(prefill_rows))
        heads = program.attentions[0].k.heads
        transfers = Transfers(berths, heads, kv.page_bytes // kv.heads * heads + state_bytes)
        memory["transfers"] = berths * transfers.page_bytes * (not hardware.on_gpu)
    if hardware.on_gpu:
        memory["processes"] = gpu.LIBRARY_BYTES
        if mesh.ranks > 1:
            memory["exchange"] += gpu.collective_bytes(program, mesh)
    pages, set_by["pages"] = _pages(kv, page_bytes, settings, hardware, memory, context)
    tokens, bound = max(pages, 0) * kv.page_size, set_by["pages"]
    least = _least_context(kv, settings, bound, tokens, context)
    if tokens < context:  # One sequence must fit the pool, so a small pool shortens the context.
        context, set_by["context_length"] = max(tokens, least), bound
    if tokens < least:
        pages = kv.pages_for(least)
        reason = "--context-length" if settings.context_length else "the shortest useful context"
        set_by["pages"] = set_by["context_length"] = reason
    memory["kv"] = pages * page_bytes
    sizes = (pages, context, seats, step_rows, prefill_rows, logit_rows)
    plan = Plan(kv, vocab, *sizes, set_by, memory, graph_rows, split_slots, trees)
    plan = replace(plan, state_width=program.state_width, mesh=mesh, gathered_rows=gathered_rows)
    plan = replace(plan, outbox_bytes=outbox, inbox_bytes=inbox, transfers=transfers)
    # On a GPU a pool that nobody shares gains nothing from it, and is allocated whole.
    if settings.memory_pool or not (settings.disable_elastic_memory or hardware.on_gpu):
        programs = [model for model, _ in wholes]
        plan = replace(plan, elastic=_elastic(plan, programs, layouts, hardware))
    if tokens < least:
        raise DoesNotFit(_shortfall(plan, hardware, bound, tokens), plan)
    return plan


def draft_plan(plan: Plan, draft: Program) -> Plan:
    """A draft model has the target's seats, rows and page numbers."""
    kv, size = plan.speculation and plan.speculation.kv, draft.embedding.rows
    assert kv
    return replace(plan, kv=kv, vocab=Vocab(size, size), graph_rows=[])


def rank_plan(plan: Plan, placed: Program) -> Plan:
    """The plan counts rank 0's KV heads. Another rank may have fewer."""
    return replace(plan, kv=replace(plan.kv, heads=placed.attentions[0].k.heads))


def _elastic(
    plan: Plan, programs: list[Program], layouts: list[KvLayout], hardware: Hardware
) -> Elastic:
    """A budget counts one GPU, or all of a CPU's ranks."""
    size, strides = plan.mesh.group_size, []
    for rank in range(1 if hardware.on_gpu else size):
        for program, layout in zip(programs, layouts, strict=True):
            first = program.attentions[0]
            kv = replace(
                layout, heads=len(share_heads(first.q.heads, first.k.heads, size, rank)[1])
            )
            strides.append(kv.native_stride if hardware.executor == "native" else kv.page_bytes)
        strides += [2 * plan.state_width * plan.kv.page_size] if plan.state_width else []
    spare = hardware.memory_bytes - sum(plan.memory_bytes.values()) + plan.memory_bytes["kv"]
    ranks = plan.mesh.ranks * plan.mesh.replicas
    budget = plan.memory_bytes["kv"] if hardware.on_gpu else spare * ranks // 2
    return Elastic(max(1, CHUNK_BYTES // strides[0]), strides, budget)


def _vocab(program: Program, tokenizer_size: int | None) -> Vocab:
    size = program.logits.width
    if tokenizer_size and tokenizer_size > size:
        raise StartError(
            f"The tokenizer has {tokenizer_size:,} tokens, and the embedding only {size:,} rows."
        )
    return Vocab(size, tokenizer_size or size)


def _kv_layout(program: Program, settings: Settings, hardware: Hardware) -> KvLayout:
    first = program.attentions[0]
    dims = (first.k.head_dim, first.v.head_dim if first.v else 0)
    # A GPU's matrix units need keys of the queries' type.
    element: KvType = program.dtype if hardware.executor == "torch" else "bfloat16"
    if settings.kv_cache_dtype != "auto":
        element = settings.kv_cache_dtype
    return KvLayout(len(program.attentions), first.k.heads, *dims, element)


def _activation_bytes(program: Program, rows: dict[Rows, int]) -> int:
    """The program's buffers in fp32, and the packed copy of the widest input to a product."""
    values = sum(b.width * rows[b.rows] for b in program.buffers)
    widest = max(op.x.width for op in program.ops if isinstance(op, Linear))
    return 4 * (values + widest * max(rows["step"], rows["gathered"]))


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


def _pages(
    kv: KvLayout,
    page_bytes: int,
    settings: Settings,
    hardware: Hardware,
    memory: dict[str, int],
    context: int,
) -> tuple[int, str]:
    spare = (hardware.memory_bytes - sum(memory.values())) // page_bytes
    bounds = [(spare * (98 if hardware.on_gpu else 90) // 100, "the free memory")]
    if settings.max_total_tokens:
        bounds.append((settings.max_total_tokens // kv.page_size, "--max-total-tokens"))
    if fraction := settings.mem_fraction_static:
        share = int(fraction * hardware.memory_bytes) - memory["weights"]
        bounds.append((share // page_bytes, "--mem-fraction-static"))
    elif not (settings.max_total_tokens or hardware.on_gpu or settings.memory_pool):
        # The cache grows into its whole pool in time, and other programs share this memory.
        bounds.append((max(spare // 2, kv.pages_for(context)), "half of the free memory"))
    return min(bounds)


def _least_context(kv: KvLayout, settings: Settings, bound: str, tokens: int, context: int) -> int:
    if bound != "--max-total-tokens":
        return settings.context_length or min(context, LEAST_CONTEXT)
    if not tokens:
        raise StartError(f"--max-total-tokens must be at least one page, {kv.page_size}.")
    return 1


def _shortfall(plan: Plan, hardware: Hardware, bound: str, tokens: int) -> str:
    memory = plan.memory_bytes
    if tokens >= LEAST_CONTEXT:
        advice = f"use --context-length {tokens}"
    elif bound == "--mem-fraction-static":
        advice = "raise --mem-fraction-static or leave it out"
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
