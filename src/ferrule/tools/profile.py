"""Times each op of the native executor on a step of a given shape, beside the work that it does."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.executor import CpuExecutor
from ferrule.program.last_layer import logit_tail
from ferrule.program.ops import (
    Attention,
    CompressedAttention,
    Experts,
    HeadLinear,
    Indexer,
    Linear,
    Op,
    Recurrence,
)
from ferrule.protocol.request import Request, as_tokens
from ferrule.protocol.step import LIVE_STATE, NULL_PAGE, NewSequence, ScheduledSequence, Step
from ferrule.tools.limits import Limits
from ferrule.utils.errors import StartError
from ferrule.weights.schemes import Scheme


@dataclass(frozen=True)
class ProfileShape:
    """So many sequences each compute `rows` tokens after `context` others, and sample."""

    name: str
    sequences: int
    context: int
    rows: int


@dataclass
class Line:
    """The ops of one name, over all layers."""

    seconds: float = 0
    read_bytes: float = 0  # weights, KV and recurrent state; activations stay in the cache
    operations: float = 0
    least_seconds: float = 0  # what memory or arithmetic allows, whichever is slower


class StepTime(NamedTuple):
    seconds: float
    op_seconds: list[float]


def time_step(executor: CpuExecutor, step: Step) -> StepTime:
    before = np.array(executor.cpu_model.op_seconds())
    executor.forward(step)
    seconds = executor.sample({})().seconds
    return StepTime(seconds, (executor.cpu_model.op_seconds() - before).tolist())


def median_time(executor: CpuExecutor, step: Step, seconds: float) -> StepTime:
    """Of as many runs as fit into `seconds`, and at least three."""
    runs: list[StepTime] = []
    while len(runs) < 3 or sum(run.seconds for run in runs) < seconds:
        runs.append(time_step(executor, step))
    return sorted(runs)[len(runs) // 2]


def profile(
    executor: CpuExecutor, shape: ProfileShape, limits: Limits, time: StepTime
) -> dict[str, Line]:
    """Sets a step's times beside its work. "rest" is outside any op."""
    total, op_seconds = time
    lines: defaultdict[str, Line] = defaultdict(Line)
    tail = logit_tail(executor.program)
    last_rows = replace(shape, context=shape.context + shape.rows - 1, rows=1)
    timed = zip(executor.program.ops, op_seconds, executor.weight_bytes, strict=True)
    for index, (op, took, size) in enumerate(timed):
        computed = last_rows if tail and index >= tail.start else shape
        read_bytes, operations = _work(executor, op, size, computed)
        rate = limits.integer_ops_per_s if _integer(executor.scheme, op) else limits.float_ops_per_s
        line = lines[op_name(op)]
        line.seconds += took
        line.read_bytes += read_bytes
        line.operations += operations
        line.least_seconds += max(read_bytes / limits.bytes_per_s, operations / rate)
    return lines | {"rest": Line(total - sum(op_seconds))}


def make_step(executor: CpuExecutor, shape: ProfileShape) -> Step:
    plan, length = executor.plan, shape.context + shape.rows
    groups = len(plan.caches)
    # For each entry of a sequence's page tables, in a step's order: whether a row sees it.
    seen = [
        entry >= plan.kv.first_page(group.window, shape.context)
        for entry in range(plan.kv.pages_for(length))
        for group in plan.caches
    ]
    pages = -(-sum(seen) // groups) * groups
    for needed, limit in [
        (length + 1, "context_length"),
        (shape.sequences, "max_running_requests"),
        (shape.sequences * shape.rows, "max_batch_tokens"),
        (shape.sequences * pages, "pages"),
    ]:
        if needed > getattr(plan, limit):
            raise StartError(
                f"The {shape.name} step needs {needed} for the plan's {limit}, which "
                f"{plan.set_by[limit]} sets to {getattr(plan, limit)}."
            )

    def admitted(
        req_index: int, context: int, rows: int, table: Iterable[int]
    ) -> tuple[NewSequence, ScheduledSequence]:
        rng = np.random.default_rng(req_index)
        prompt = rng.integers(plan.vocab.tokenizer_size, size=context + rows)
        new = NewSequence(req_index, Request(as_tokens(prompt), 1), 0, [], context)
        new.checkpoint = LIVE_STATE if context else None
        return new, ScheduledSequence(req_index, req_index, rows, list(table), sample=True)

    def together(pairs: list[tuple[NewSequence, ScheduledSequence]]) -> Step:
        return Step([new for new, _ in pairs], [seq for _, seq in pairs])

    # A page that was never written is not backed by memory, and would read too fast.
    used = range(shape.sequences * pages)
    for first in used[:: plan.max_running_requests * groups]:
        batch = enumerate(used[first::groups][: plan.max_running_requests])
        executor.forward(together([admitted(i, 0, 1, used[p : p + groups]) for i, p in batch]))
        executor.sample({})()
    free = iter(used)
    tables = [[next(free) if s else NULL_PAGE for s in seen] for _ in range(shape.sequences)]
    return together([admitted(i, shape.context, shape.rows, t) for i, t in enumerate(tables)])


def op_name(op: Op) -> str:
    if not isinstance(op, Linear):
        return type(op).__name__.lower()
    names = (part.module.rpartition(".")[2].removesuffix("_proj") for part in op.weight.parts)
    return {"vocabulary": "head", "router": "router"}.get(op.weight.role) or "+".join(
        dict.fromkeys(names)
    )


def _integer(scheme: Scheme, op: Op) -> bool:
    weight = op.weight if isinstance(op, Linear) else op.down if isinstance(op, Experts) else None
    form = weight and scheme.form(weight)
    return bool(form and form.code != "e4m3")


def _work(
    executor: CpuExecutor, op: Op, weight_bytes: int, shape: ProfileShape
) -> tuple[float, float]:
    """The bytes that the op must read from memory, and its multiplications and additions."""
    on_logits = executor.program.rows_of(op.out) == "logit"
    rows = shape.sequences * (1 if on_logits else shape.rows)
    match op:
        case Linear():
            return weight_bytes, 2 * rows * op.weight.rows * op.weight.columns
        case HeadLinear():
            each = op.weights.rows * op.weights.weight.columns
            return weight_bytes, 2 * rows * op.weights.count * each
        case Experts():
            top_k = op.out.heads
            used = 1 - (1 - top_k / op.down.count) ** rows  # if every choice is as likely
            each = sum(w.weight.rows * w.weight.columns for w in (op.gate_up, op.down))
            return weight_bytes * used, 2 * rows * top_k * each
        case Attention():
            kv = executor.plan.kv
            positions = range(shape.context, shape.context + shape.rows)
            seen = np.array([at + 1 - op.mask.oldest(at) for at in positions])
            tokens = seen[0] + shape.rows - 1
            if isinstance(op, CompressedAttention):  # An entry is as large as a token's key.
                entries = (np.array(positions) + 1) // op.ratio if op.ratio else 0 * seen
                read_entries = entries.clip(max=op.chosen.width) if op.chosen else entries
                seen, tokens = seen + read_entries, tokens + min(entries[-1], read_entries.sum())
            elif op.chosen:
                seen = seen.clip(max=op.chosen.head_dim * op.block)
                tokens = min(tokens, seen.sum())
            read = shape.sequences * tokens * kv.bytes_of(kv.places[op.layer].spec)
            return read, 2.0 * shape.sequences * seen.sum() * (op.q.width + op.out.width)
        case Indexer():
            kv, seen = executor.plan.kv, shape.context + 1 + np.arange(shape.rows)
            scored = shape.sequences * seen[seen > op.out.head_dim * (op.ratio or op.block)]
            read = scored.max(initial=0) * kv.bytes_of(kv.places[op.layer].spec)
            return read, 2.0 * scored.sum() / (op.ratio or 1) * op.q.width
        case Recurrence():
            # A step reads each state once and writes it once. A row multiplies and adds each
            # element for the new state, and again for the output.
            elements = op.state.planes * len(op.state.held)
            return 2 * 4 * elements * shape.sequences, 4 * rows * elements
    return 0, 0
