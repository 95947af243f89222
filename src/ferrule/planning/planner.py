"""Makes the Plan. A pure function: it needs no weights, and not the machine itself."""

from dataclasses import dataclass

from ferrule.core.errors import StartError
from ferrule.core.plan import KvLayout, Plan, Vocab
from ferrule.core.program import Linear, Program
from ferrule.core.settings import Settings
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


def make_plan(
    program: Program, settings: Settings, hardware: Hardware, tokenizer_size: int | None = None
) -> Plan:
    """Raises StartError if the model does not fit."""
    vocab = _vocab(program, tokenizer_size)
    kv = _kv_layout(program)
    set_by = {"seats": "--max-running-requests", "prefill_rows": "--chunked-prefill-size"}
    seats = min(settings.max_running_requests or SEATS, MOST_ROWS)
    prefill_rows = settings.chunked_prefill_size or PREFILL_ROWS
    if prefill_rows < 0:
        prefill_rows, set_by["prefill_rows"] = settings.max_prefill_tokens, "--max-prefill-tokens"
    prefill_rows = min(prefill_rows, MOST_ROWS)
    # Every running sequence can decode beside a full chunk of prompt.
    step_rows = seats + prefill_rows
    set_by["step_rows"] = f"{set_by['seats']} and {set_by['prefill_rows']}"
    logit_rows = max(seats, LEAST_LOGIT_ROWS)
    set_by["logit_rows"] = set_by["seats"]

    memory = {
        "weights": sum(weight_bytes(w, program.dtype) for w in program.weights),
        "activations": _activation_bytes(program, step_rows, logit_rows),
        "processes": PROCESS_BYTES,
    }
    context, set_by["context_length"] = _context(program, settings)
    pages, set_by["pages"] = _pages(kv, settings, hardware, memory, context)
    if pages < kv.pages_for(context):
        context = _shorter_context(kv, settings, hardware, memory, pages, set_by["pages"], context)
        set_by["context_length"] = set_by["pages"]
    memory["kv"] = pages * kv.page_bytes
    return Plan(
        kv, vocab, pages, context, seats, step_rows, prefill_rows, logit_rows, set_by, memory
    )


def _vocab(program: Program, tokenizer_size: int | None) -> Vocab:
    size = program.logits.width
    if tokenizer_size and tokenizer_size > size:
        raise StartError(
            f"The tokenizer has {tokenizer_size:,} tokens, and the embedding only {size:,} rows."
        )
    return Vocab(size, tokenizer_size or size)


def _kv_layout(program: Program) -> KvLayout:
    first = program.attentions[0]
    return KvLayout(
        len(program.attentions), first.k.heads, first.k.head_dim, first.v.head_dim if first.v else 0
    )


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
    kv: KvLayout, settings: Settings, hardware: Hardware, memory: dict[str, int], context: int
) -> tuple[int, str]:
    spare = (hardware.memory_bytes - sum(memory.values())) // kv.page_bytes
    bounds = [(spare * 9 // 10, "the free memory")]
    if settings.max_total_tokens:
        bounds.append((settings.max_total_tokens // kv.page_size, "--max-total-tokens"))
    if fraction := settings.mem_fraction_static:
        share = int(fraction * hardware.memory_bytes) - memory["weights"]
        bounds.append((share // kv.page_bytes, "--mem-fraction-static"))
    elif not settings.max_total_tokens:
        # The cache grows into its whole pool in time, and other programs share this memory.
        bounds.append((max(spare // 2, kv.pages_for(context)), "half of the free memory"))
    return min(bounds)


def _shorter_context(
    kv: KvLayout,
    settings: Settings,
    hardware: Hardware,
    memory: dict[str, int],
    pages: int,
    bound: str,
    context: int,
) -> int:
    """One sequence must fit the pool, so a small pool shortens the context."""
    tokens = max(pages, 0) * kv.page_size
    if bound == "--max-total-tokens":
        if tokens:
            return tokens
        raise StartError(f"--max-total-tokens must be at least one page, {kv.page_size}.")
    least = settings.context_length or min(context, LEAST_CONTEXT)
    if tokens >= least:
        return tokens
    if tokens >= LEAST_CONTEXT:
        advice = f"use --context-length {tokens}"
    elif bound == "--mem-fraction-static":
        advice = "raise --mem-fraction-static or leave it out"
    elif memory["weights"] + PROCESS_BYTES < hardware.memory_bytes * 0.9:
        advice = "lower --chunked-prefill-size and --max-running-requests"
    else:
        advice = "free some, or use a smaller model"
    parts = memory | {f"the KV of {least:,} tokens": kv.pages_for(least) * kv.page_bytes}
    needs = ", ".join(f"{size / MIB:,.0f} MiB for {part}" for part, size in parts.items())
    raise StartError(
        f"Too little memory: {hardware.memory_bytes / MIB:,.0f} MiB are free, "
        f"and the model needs {needs}; {advice}."
    )
