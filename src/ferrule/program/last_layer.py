"""Finds where a program stops needing the rows that get no logits."""

from dataclasses import dataclass

from ferrule.program import ops
from ferrule.program.ops import Op
from ferrule.program.program import Program
from ferrule.program.values import Value

ROW_BY_ROW = (
    ops.Norm | ops.Linear | ops.HeadLinear | ops.Route | ops.Experts | ops.Combine
    | ops.Add | ops.Scale | ops.Select | ops.Multiply | ops.SumSquares
    | ops.StreamWeights | ops.MixStreams
)  # fmt: skip


@dataclass(frozen=True)
class LogitTail:
    """After the last cache has been written, only logit rows matter."""

    start: int  # the index of the last attention, or of the norm that follows a later recurrence
    carried: tuple[int, ...]  # the buffers of step rows that later ops read from before


def logit_tail(program: Program) -> LogitTail | None:
    """None if every row is needed: for a draft's hidden states, or by other attention groups."""
    starts = [index for index, op in enumerate(program.ops) if isinstance(op, ops.Attention)]
    recurrences = [i for i, op in enumerate(program.ops) if isinstance(op, ops.Recurrence)]
    if recurrences and recurrences[-1] > max(starts, default=0):
        # A norm must see every row's output on every rank, or a NaN state could enter the cache.
        later = list(enumerate(program.ops))[recurrences[-1] :]
        starts = [index for index, op in later if isinstance(op, ops.Norm) and op.add][:1]
    if not starts or any(program.rows_of(x) != "logit" for x in program.outputs.values()):
        return None
    tail = program.ops[starts[-1] + 1 :]
    if not all(_can_drop_rows(program, op) for op in tail):
        return None
    written: list[Value] = []
    carried: set[int] = set()
    for op in tail:
        values = ops.values_of(op)
        results = () if isinstance(op, ops.Scale | ops.StoreHidden) else ("out", "inner")
        for name, value in values.items():
            if name not in results and not any(_covers(done, value) for done in written):
                carried.add(value.buffer)
        written += (value for name, value in values.items() if name in results)
    of_step = (buffer for buffer in sorted(carried) if program.buffers[buffer].rows == "step")
    return LogitTail(starts[-1], tuple(of_step))


def _can_drop_rows(program: Program, op: Op) -> bool:
    match op:
        case ops.StoreHidden():
            return program.rows_of(op.out) == "logit"
        case ops.Collective():
            # All ranks must decide alike, and only rank 0 has a tally.
            return op.kind in ("all_reduce", "all_gather_columns", "tally")
    return isinstance(op, ROW_BY_ROW)


def _covers(whole: Value, part: Value) -> bool:
    inside = whole.offset <= part.offset and part.offset + part.width <= whole.offset + whole.width
    return whole.buffer == part.buffer and inside
