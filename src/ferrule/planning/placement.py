"""Places a program on one rank of a mesh: cuts its weights, and inserts the collectives.

Within an attention group, the residual stream is whole on every rank. Heads, the vocabulary and
an MLP's inner width are split, and the product that reads a split value gives a partial sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ferrule.config.mesh import Mesh, even_share
from ferrule.program.ops import (
    Attention,
    Buffer,
    Collective,
    CollectiveKind,
    Combine,
    Embed,
    Experts,
    HeadLinear,
    Linear,
    Op,
    Program,
    Route,
    Rows,
    Shard,
    Value,
    Weight,
)


def place(program: Program, mesh: Mesh, rank: int) -> Program:
    """No rank holds more heads, rows, columns or experts than rank 0."""
    return program if mesh.ranks == 1 else _Placer(program, mesh, rank).run()


def share_heads(queries: int, keys: int, ranks: int, rank: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Its KV heads all serve equally many of its queries.

    So ranks take whole KV heads while there are enough, and otherwise share out each one's queries.
    """
    group = queries // keys
    if ranks <= keys:
        own = even_share(keys, ranks, rank)
        return range(own.start * group, own.stop * group), own
    # Counted from the end, so that the first head gets the fewest ranks.
    sharers = [even_share(ranks, keys, keys - 1 - head) for head in range(keys)]
    head = next(head for head, own in enumerate(sharers) if ranks - 1 - rank in own)
    own = even_share(group, len(sharers[head]), rank - (ranks - sharers[head].stop))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def share_width(width: int, ranks: int, rank: int) -> range:
    """Cuts at the edges of quantization blocks, or else of kernels' spans, where that is fair."""
    # A coarser edge may cost the slowest rank 3% more columns; the figure is a judgement.
    fair = -(-width // ranks) * 1.03
    coarse = (unit for unit in (128, 64) if len(even_share(width, ranks, 0, unit)) <= fair)
    units = (unit for unit in (*coarse, 32, 1) if even_share(width, ranks, ranks - 1, unit))
    return even_share(width, ranks, rank, next(units))


class _Split(NamedTuple):
    value: Value  # on this rank
    columns: range  # which of the whole value's those are


class _Placer:
    def __init__(self, program: Program, mesh: Mesh, rank: int) -> None:
        self._program, self._mesh, self._rank = program, mesh, rank
        self._member = rank % mesh.group_size
        first = program.attentions[0]
        self._all_heads = first.q.heads, first.k.heads
        self._queries, self._keys = share_heads(*self._all_heads, mesh.group_size, self._member)
        self._ops: list[Op] = []
        # Values that shared a buffer still do, if they are still of one shape.
        self._buffers: dict[tuple[int, Buffer], int] = {}
        self._splits: dict[tuple[int, int], _Split] = {}  # by the whole value's buffer and offset
        self._rows: Rows | None = None  # in place of each buffer's own

    def run(self) -> Program:
        for block in _blocks(self._program.ops):
            if len(block) > 1:
                self._mlp(block)
            elif self._place(block[0], self._mesh.group_size, self._member):
                self._within_group("all_reduce", block[0].out)
        logits = self._program.logits
        if self._mesh.group_size > 1:
            self._ops.append(
                Collective(self._whole(logits), self._value(logits), "all_gather_columns")
            )
        size = self._mesh.group_size
        shares = (share_heads(*self._all_heads, size, member) for member in range(size))
        return replace(
            self._program,
            ops=tuple(self._ops),
            buffers=tuple(buffer for _, buffer in self._buffers),
            logits=self._whole(logits),
            widest_group=max(len(queries) // len(keys) for queries, keys in shares),
        )

    def _mlp(self, block: Sequence[Op]) -> None:
        mesh, first, out = self._mesh, block[0], block[-1].out
        assert isinstance(first, Linear)
        if mesh.dispatch != "none":
            for op in block:
                if isinstance(op, Experts):
                    self._dispatch(op)
                elif self._place(op, mesh.group_size, self._member):
                    self._within_group("all_reduce", op.out)
            if isinstance(block[-1], Combine):
                self._within_group("all_gather_rows", out)
        elif mesh.groups == 1:
            for op in block:
                self._place(op, mesh.ranks, self._rank)
            self._within_group("all_reduce", out)
        else:
            x = self._whole(first.x)
            self._ops += [
                Collective(x, x, "spread", micro_batch) for micro_batch in range(mesh.micro_batches)
            ]
            self._rows = "gathered"
            for micro_batch in range(mesh.micro_batches):
                self._ops.append(Collective(self._whole(first.x), x, "gather", micro_batch))
                for op in block:
                    self._place(op, mesh.ranks, self._rank)
                self._ops.append(
                    Collective(partial := self._whole(out), partial, "scatter", micro_batch)
                )
            self._rows = None
            self._ops += [
                Collective(self._whole(out), partial, "sum", h) for h in range(mesh.micro_batches)
            ]
            self._within_group("all_gather_rows", out)

    def _dispatch(self, op: Experts) -> None:
        """Sends every micro-batch before it waits for one, so transfers overlap the experts."""
        micro_batches, count = range(self._mesh.micro_batches), op.down.count
        x, choices = self._whole(op.x), self._whole(op.choices)
        self._ops.append(Collective(choices, choices, "announce", 0, count))
        self._ops += [Collective(x, x, "dispatch", micro_batch) for micro_batch in micro_batches]
        self._rows = "gathered"
        for micro_batch in micro_batches:
            self._ops.append(Collective(self._whole(op.x), x, "receive", micro_batch))
            self._ops.append(Collective(self._whole(op.choices), choices, "label", micro_batch))
            self._place(op, self._mesh.ranks, self._rank)
            self._ops.append(
                Collective(results := self._whole(op.out), results, "give_back", micro_batch)
            )
        self._rows = None
        self._ops += [
            Collective(self._whole(op.out), results, "collect", micro_batch)
            for micro_batch in micro_batches
        ]

    def _place(self, op: Op, ranks: int, rank: int) -> bool:
        """Emits the op as one of so many ranks runs it. True if its output is a partial sum."""
        values = {name: v for name, v in vars(op).items() if isinstance(v, Value)}
        written = [values.pop(name) for name in ("out", "inner") if name in values]
        changes: dict[str, Any] = {name: self._value(v) for name, v in values.items()}
        for value in written:
            if all(value.buffer != read.buffer for read in values.values()):
                self._forget(value)
        partial = False
        match op:
            case Embed():
                changes["table"], partial = _vocabulary(op.table, ranks, rank), True
            case Linear() if split := self._splits.get((op.x.buffer, op.x.offset)):
                changes["weight"], partial = _cut(op.weight, columns=split.columns), True
            case Linear():
                changes["weight"], changes["out"] = self._linear(op, ranks, rank)
            case HeadLinear():
                weight = _cut(op.weights.weight, self._head_rows(op.weights.weight))
                changes["weights"] = replace(op.weights, weight=weight, count=len(self._queries))
                self._split_heads(op.out)
            case Attention():
                self._split_heads(op.out)
            case Experts():
                changes |= self._experts(op)
        if "out" not in changes:
            changes["out"] = self._value(op.out)
        self._ops.append(replace(op, **changes))
        tallies = self._mesh.ep_size > 1 and self._mesh.dispatch == "none" and not self._rank
        if isinstance(op, Route) and tallies:
            self._ops.append(Collective(changes["out"], changes["out"], "tally"))
        return partial

    def _linear(self, op: Linear, ranks: int, rank: int) -> tuple[Weight, Value]:
        weight = op.weight
        if weight.role == "vocabulary":
            weight = _vocabulary(weight, ranks, rank)
            return weight, self._split(op.out, range(weight.rows))
        if op.gate:
            inner = share_width(op.out.width, ranks, rank)
            return _cut(weight, (inner, inner)), self._split(op.out, inner)
        if not weight.parts[0].heads:
            return weight, self._whole(op.out)
        held = _cut(weight, self._head_rows(weight))
        out, whole_offset, offset = self._narrow(op.out, held.rows), 0, 0
        for part, rows in zip(weight.parts, held.held.rows, strict=True):
            value = Value(out.buffer, len(rows), offset, len(rows) * part.heads // part.rows)
            self._splits[op.out.buffer, whole_offset] = _Split(value, rows)
            whole_offset, offset = whole_offset + part.rows, offset + len(rows)
        return held, out

    def _experts(self, op: Experts) -> dict[str, Any]:
        each = self._mesh.ranks // self._mesh.ep_size
        numbers = even_share(op.down.count, self._mesh.ep_size, self._rank // each)
        inner, top_k = share_width(op.inner.head_dim, each, self._rank % each), op.inner.heads
        gate_up, down = _cut(op.gate_up.weight, (inner, inner)), _cut(op.down.weight, columns=inner)
        return {
            "inner": replace(self._narrow(op.inner, top_k * len(inner)), heads=top_k),
            "gate_up": replace(op.gate_up, weight=gate_up, shard=numbers),
            "down": replace(op.down, weight=down, shard=numbers),
        }

    def _head_rows(self, weight: Weight) -> tuple[range, ...]:
        rows = []
        for part in weight.parts:
            own = self._queries if part.heads == self._all_heads[0] else self._keys
            rows.append(range(*(end * part.rows // part.heads for end in (own.start, own.stop))))
        return tuple(rows)

    def _split_heads(self, value: Value) -> None:
        own, dim = self._queries, value.head_dim
        self._split(value, range(own.start * dim, own.stop * dim), len(own))

    def _split(self, value: Value, columns: range, heads: int = 1) -> Value:
        own = replace(self._narrow(value, len(columns)), heads=heads)
        self._splits[value.buffer, value.offset] = _Split(own, columns)
        return own

    def _forget(self, value: Value) -> None:
        self._splits = {key: s for key, s in self._splits.items() if key[0] != value.buffer}

    def _value(self, value: Value) -> Value:
        split = self._splits.get((value.buffer, value.offset))
        return split.value if split else self._whole(value)

    def _whole(self, value: Value) -> Value:
        width = self._program.buffers[value.buffer].width
        return replace(value, buffer=self._narrow(value, width).buffer)

    def _narrow(self, value: Value, width: int) -> Value:
        key = value.buffer, Buffer(width, self._rows or self._program.rows_of(value))
        return Value(self._buffers.setdefault(key, len(self._buffers)), width)

    def _within_group(self, kind: CollectiveKind, value: Value) -> None:
        if self._mesh.group_size > 1:
            self._ops.append(Collective(self._whole(value), self._whole(value), kind))


def _blocks(ops: Sequence[Op]) -> Iterator[Sequence[Op]]:
    """Each op by itself; but an MLP, a mixture, or a shared MLP and its mixture, together."""
    start = 0
    while start < len(ops):
        first, end = ops[start], start
        if isinstance(first, Linear) and first.gate:
            end += 2
        if isinstance(router := ops[end], Linear) and router.weight.role == "router":
            end = 1 + next(i for i in range(end, len(ops)) if isinstance(ops[i], Combine))
        yield ops[start : (start := max(end, start + 1))]


def _vocabulary(weight: Weight, ranks: int, rank: int) -> Weight:
    """With a token map, the ranks divide its rows, which come from the whole head."""
    own = even_share(weight.rows, ranks, rank)
    if weight.row_ids:
        return replace(weight, row_ids=weight.row_ids[own.start : own.stop])
    return _cut(weight, (own,))


def _cut(weight: Weight, rows: tuple[range, ...] = (), columns: range | None = None) -> Weight:
    return replace(weight, shard=Shard(rows or weight.held.rows, columns or weight.held.columns))
