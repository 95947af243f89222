"""Makes the Plan. A pure function: it needs no weights, and not the machine itself."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ferrule.core.errors import StartError
from ferrule.core.plan import KvLayout, KvType, Plan, Vocab
from ferrule.core.program import Linear, Program
from ferrule.core.settings import Settings
from ferrule.planning import gpu
from ferrule.planning.trees import plan_trees
from ferrule.weights.schemes import FLOAT, Scheme
from ferrule.weights.sizes import weight_bytes

MIB = 2**20
SEATS = 256
# A larger chunk is no faster on a CPU, and its activations fall out of the cache.
PREFILL_ROWS = 1024
# Enough rows for prompt logprobs to keep the matrix unit busy.
LEAST_LOGIT_ROWS = 64
MOST_ROWS = 2**19
LEAST_CONTEXT = 256
# Two interpreters, the tokenizer, and the requests that wait.
PROCESS_BYTES = 256 * MIB


@dataclass(frozen=True)
class Hardware:
    memory_bytes: int  # free, before anything is loaded
    executor: Literal["native", "torch"] = "native"
    on_gpu: bool = False  # the memory is a GPU's, and no other program is expected to want it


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
    vocab = _vocab(program, tokenizer_size)
    kv = _kv_layout(program, settings, hardware)
    usual = gpu.limits(hardware.memory_bytes) if hardware.on_gpu else (SEATS, PREFILL_ROWS)
    set_by = {"seats": "--max-running-requests", "prefill_rows": "--chunked-prefill-size"}
    seats = min(settings.max_running_requests or usual[0], MOST_ROWS)
    prefill_rows = settings.chunked_prefill_size or usual[1]
    if prefill_rows < 0:
        prefill_rows, set_by["prefill_rows"] = settings.max_prefill_tokens, "--max-prefill-tokens"
    prefill_rows = min(prefill_rows, MOST_ROWS)
    # Every running sequence can decode beside a full chunk of prompt.
    step_rows = seats + prefill_rows
    set_by["step_rows"] = f"{set_by['seats']} and {set_by['prefill_rows']}"
    logit_rows = max(seats, LEAST_LOGIT_ROWS)
    set_by["logit_rows"] = set_by["seats"]
    models = [(program, scheme), *([draft] if draft else [])]
    layouts = [_kv_layout(model, settings, hardware) for model, _ in models]
    if trees := plan_trees(settings, hardware.on_gpu, seats, layouts[1] if draft else None):
        step_rows, logit_rows = step_rows + trees.rows, logit_rows + trees.rows
        for limit in ("step_rows", "logit_rows"):
            set_by[limit] += ", with the drafts"
    state_bytes = 2 * program.state_width * kv.page_size
    page_bytes = sum(layout.page_bytes for layout in layouts) + state_bytes

    rows = step_rows, logit_rows
    memory = {
        "weights": sum(weight_bytes(*model) for model in models),
        "activations": sum(_activation_bytes(model, *rows) for model, _ in models),
        "processes": PROCESS_BYTES,
    }
    context, set_by["context_length"] = _context(program, settings)
    graph_rows, split_slots = [], 0
    if hardware.executor == "torch":
        graph_rows = gpu.graph_rows(settings, hardware.on_gpu, seats, step_rows)
        split_slots, set_by["graph_rows"] = gpu.SPLIT_SLOTS, "--cuda-graph-max-bs"
        memory["activations"] = sum(gpu.activation_bytes(model, *rows) for model, _ in models)
        memory["seats"] = len(models) * gpu.seat_bytes(seats, vocab, kv.pages_for(context))
        memory["workspace"] = sum(
            gpu.workspace_bytes(model, settings, layout, *rows)
            for (model, _), layout in zip(models, layouts, strict=True)
        )
        memory["graphs"] = gpu.GRAPH_BYTES * len(graph_rows)
    if hardware.on_gpu:
        memory["processes"] = gpu.LIBRARY_BYTES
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
    limits = (pages, context, seats, step_rows, prefill_rows, logit_rows)
    plan = Plan(
        kv, vocab, *limits, set_by, memory, graph_rows, split_slots, trees, program.state_width
    )
    if tokens < least:
        raise DoesNotFit(_shortfall(plan, hardware, bound, tokens), plan)
    return plan


def draft_plan(plan: Plan, draft: Program) -> Plan:
    """A draft model has the target's seats, rows and page numbers."""
    kv, size = plan.speculation and plan.speculation.kv, draft.embedding.rows
    assert kv
    return replace(plan, kv=kv, vocab=Vocab(size, size), graph_rows=[])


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


def _activation_bytes(program: Program, step_rows: int, logit_rows: int) -> int:
    """The program's buffers in fp32, and the packed copy of the widest input to a product."""
    values = sum(b.width * (logit_rows if b.logit_rows else step_rows) for b in program.buffers)
    widest = max(op.x.width for op in program.ops if isinstance(op, Linear))
    return 4 * (values + widest * step_rows)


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
    elif not (settings.max_total_tokens or hardware.on_gpu):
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
