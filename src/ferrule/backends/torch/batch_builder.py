"""The host's record of each sequence: it checks a step against the plan, and turns it into data."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrule.backends.torch.batch import (
    NO_LIMIT,
    SAMPLE,
    STOP_BIT,
    TASK_SIZE,
    Int32Array,
    Rule,
    Shape,
    Span,
    State,
    Tiling,
    batch_size_int32,
    carve,
    places_within,
)
from ferrule.backends.torch.cache import scratch_slot, zero_slot
from ferrule.protocol.noise import noise_key
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import MAX_TOP_LOGPROBS, Logprobs
from ferrule.protocol.step import NewSequence, ScheduledSequence, Step

SampleTask = tuple[int, int, int, int]  # a row of Batch.draws


@dataclass
class SequenceState:
    tokens: list[int] = field(
        default_factory=list
    )  # -1 - sequence for those that the device sampled
    computed: int = 0
    pages: int = 0
    logprobs: Logprobs | None = None
    # Its tree, by node. The root's children have depth 1.
    parents: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    accepted: int = -1  # the node followed last


@dataclass
class Lists:
    """What a step's runs add to its batch."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    logits_indices: list[int] = field(default_factory=list)
    tasks: list[SampleTask] = field(default_factory=list)
    # For each row that is a node: its position, and its parent's index in the sequence's pages.
    node_positions: list[int] = field(default_factory=list)
    parent_indexes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class BatchLayout:
    """A step, ready to go to the device."""

    scheduled: list[ScheduledSequence]
    shape: Shape
    data: Int32Array  # the batch's arrays
    patches: Int32Array  # (sequence, column, value): changes to the State
    cleared: list[int]  # sequences whose counts and biases must be zeroed before the patches
    spans: Int32Array  # in the order of the rows
    firsts: list[int]  # for each run, in the step's order: its first row,
    logit_ends: list[int]  # where its logit rows end,
    logprobs: list[Logprobs | None]  # and what it wants


class BatchBuilder:
    def __init__(self, plan: Plan, state: State, tiling: Tiling) -> None:
        self._plan, self._state, self._tiling = plan, state, tiling
        self._seq_states = [SequenceState() for _ in range(plan.max_running_requests)]
        self.pages = np.zeros((plan.max_running_requests, plan.pages_per_sequence), np.int32)
        # A step also lists the earlier nodes of the trees that it adds to.
        earlier = plan.max_running_requests * plan.speculation.slots if plan.speculation else 0
        self.most_nodes = plan.max_batch_tokens + earlier

    def lay_out(self, step: Step, bucket: Shape | None) -> BatchLayout:
        """Raises ValueError, and changes nothing, unless the step fits the plan."""
        admitted = {new.req_index: self._state_for(new) for new in step.new_sequences}
        _require(len(admitted) == len(step.new_sequences), "a request index is taken twice")
        self._check(step.scheduled, admitted)
        for index, seq_state in admitted.items():
            self._seq_states[index] = seq_state
        patches = [patch for new in step.new_sequences for patch in self._admission(new)]
        patches += [self._add_pages(seq) for seq in step.scheduled if seq.pages]

        short: list[ScheduledSequence] = []
        others: list[ScheduledSequence] = []
        for seq in step.scheduled:
            is_short = bucket or self._tiling.is_short(seq.rows + len(seq.tree))
            (short if is_short else others).append(seq)
        lists = Lists()
        spans = {seq.req_index: self._advance(seq, lists) for seq in short + others}
        for seq in step.scheduled:
            self._add_logit_rows(seq, spans[seq.req_index], lists)

        table = np.array(list(spans.values()), np.int32)
        return BatchLayout(
            step.scheduled,
            *self._pack(table, len(short), lists, bucket),
            np.concatenate([np.empty((0, 3), np.int32), *patches]),
            [new.req_index for new in step.new_sequences if _is_adjusted(new)],
            table,
            [spans[seq.req_index].first for seq in step.scheduled],
            list(accumulate(seq.logit_rows for seq in step.scheduled)),
            [self._seq_states[seq.req_index].logprobs for seq in step.scheduled],
        )

    def note_samples(self, scheduled: list[ScheduledSequence]) -> None:
        for seq in scheduled:
            if seq.sample:
                self._seq_states[seq.req_index].tokens.append(-1 - seq.req_index)

    def accept(
        self, layout: BatchLayout, nodes: Mapping[int, int]
    ) -> tuple[list[SampleTask], Int32Array]:
        """The draws after these nodes of a sampled step, and the slots to copy: [from, to].

        Raises ValueError, and changes nothing, unless each can be followed.
        """
        for index, node in nodes.items():
            _require(0 <= index < len(layout.scheduled), "the run is outside the step")
            seq = layout.scheduled[index]
            seq_state = self._seq_states[seq.req_index]
            _require(seq.sample and 0 <= node < len(seq.tree), "a run has no such node to follow")
            _require(
                seq_state.parents[node] == seq_state.accepted,
                "a node's parent is not the newest row",
            )
            _require(
                len(seq_state.tokens) < self._plan.context_length, "a sequence cannot sample here"
            )
        tasks, moves = [], []
        for index, node in nodes.items():
            seq = layout.scheduled[index]
            seq_state = self._seq_states[seq.req_index]
            if distance := node + 1 - seq_state.depths[node]:
                moves.append((seq.req_index, seq_state.computed + distance, seq_state.computed))
            logit_row = layout.logit_ends[index] - len(seq.tree) + node
            tasks.append((logit_row, seq.req_index, len(seq_state.tokens), SAMPLE))
            seq_state.computed, seq_state.accepted = seq_state.computed + 1, node
            seq_state.tokens.append(-1 - seq.req_index)
        table = np.array(moves, np.int32).reshape(-1, 3).T
        return tasks, self._slots(table[0], table[1:])

    def padding(self, shape: Shape) -> Int32Array:
        """A batch of nothing: its rows write to the scratch page, and its tiles are empty."""
        data = np.zeros(batch_size_int32(shape), np.int32)
        arrays = carve(data, shape)
        arrays["slots"][:] = arrays["logits_slots"][:] = scratch_slot(self._plan)
        return data

    def _pack(
        self, spans: Int32Array, short: int, lists: Lists, bucket: Shape | None
    ) -> tuple[Shape, Int32Array]:
        req_indices, _, rows, plain, starts, earlier, _ = spans.T
        req_indices, places = req_indices.repeat(rows), places_within(rows)
        indexes = (starts + earlier).repeat(rows) + places
        positions, before, are_nodes = indexes.copy(), indexes - 1, places >= plain.repeat(rows)
        positions[are_nodes], before[are_nodes] = lists.node_positions, lists.parent_indexes
        slots = self._slots(req_indices, indexes)
        narrow = self._tiling.cut(spans[:short], self._tiling.narrow)
        wide = self._tiling.cut(spans[short:], self._tiling.wide)
        counts = len(narrow), len(wide), len(lists.logits_indices), len(lists.parents)
        shape = bucket or Shape(len(slots), int(rows[:short].sum()), *counts)
        data = self.padding(shape)
        arrays = carve(data, shape)
        for name, values in {
            "tokens": np.array(lists.tokens),
            "positions": positions,
            "slots": slots,
            "parent_slots": np.where(
                positions, self._slots(req_indices, before), zero_slot(self._plan)
            ),
            "narrow_tiles": narrow,
            "wide_tiles": wide,
            "parents": np.array(lists.parents),
            "logits_indices": np.array(lists.logits_indices),
            "logits_slots": slots[lists.logits_indices],
            "tasks": np.array(lists.tasks).reshape(-1, TASK_SIZE),
        }.items():
            arrays[name][: len(values)] = values
        return shape, data

    def _slots(self, req_indices: Int32Array, indexes: NDArray[np.integer]) -> Int32Array:
        pages, places = np.divmod(indexes, self._plan.kv.page_size)
        slots: Int32Array = self.pages[req_indices, pages] * self._plan.kv.page_size + places
        return slots

    def _advance(self, seq: ScheduledSequence, lists: Lists) -> Span:
        """Lists the run's rows and nodes, and gives them to its sequence."""
        seq_state = self._seq_states[seq.req_index]
        if seq.rows:
            seq_state.parents, seq_state.depths, seq_state.accepted = [], [], -1
        rows = len(lists.tokens), seq.rows + len(seq.tree), seq.rows
        span = Span(
            seq.req_index, *rows, seq_state.computed, len(seq_state.parents), len(lists.parents)
        )
        seq_state.tokens += seq.tokens
        seq_state.computed += seq.rows
        lists.tokens += seq_state.tokens[span.start : seq_state.computed]
        for token, parent in seq.tree:
            seq_state.parents.append(parent)
            seq_state.depths.append(1 + (seq_state.depths[parent] if parent >= 0 else 0))
            lists.tokens.append(token)
            lists.node_positions.append(seq_state.computed - 1 + seq_state.depths[-1])
            lists.parent_indexes.append(seq_state.computed + parent)
        lists.parents += seq_state.parents
        return span

    def _add_logit_rows(self, seq: ScheduledSequence, span: Span, lists: Lists) -> None:
        """Lists the run's logit rows and draws."""
        tokens = self._seq_states[seq.req_index].tokens
        scored = range(seq.score_from, seq.score_from + seq.scored)
        targets = [(row, tokens[span.start + row + 1]) for row in scored]
        for row, target in targets + [(seq.rows - 1, SAMPLE)] * seq.sample:
            lists.tasks.append(
                (len(lists.logits_indices), seq.req_index, span.start + row + 1, target)
            )
            lists.logits_indices.append(span.first + row)
        lists.logits_indices += range(span.first + span.plain, span.first + span.rows)

    def _add_pages(self, seq: ScheduledSequence) -> Int32Array:
        seq_state = self._seq_states[seq.req_index]
        places = np.arange(seq_state.pages, seq_state.pages + len(seq.pages))
        self.pages[seq.req_index, places] = seq.pages
        seq_state.pages += len(seq.pages)
        return _patch(seq.req_index, self._state.pages_at + places, seq.pages)

    def _admission(self, new: NewSequence) -> list[Int32Array]:
        request, state = new.request, self._state
        s, logprobs = request.sampling, request.logprobs or Logprobs()
        key = noise_key(s.seed, new.choice)
        integers = {
            Rule.RANDOM: s.temperature > 0 and s.top_k != 1,
            Rule.TOP_K: s.top_k or NO_LIMIT,
            Rule.KEY_LOW: key & 0xFFFFFFFF,
            Rule.KEY_HIGH: key >> 32,
            Rule.ADJUSTED: _is_adjusted(new),
            Rule.BAN_UNTIL: min(len(request.prompt) + request.min_new_tokens, NO_LIMIT),
            Rule.SCORED: request.logprobs is not None,
            Rule.TOP: min(logprobs.top, self._plan.vocab.config_size),
            Rule.NAMED: len(logprobs.token_ids),
        }
        floats = {
            Rule.INV_TEMPERATURE: 1 / min(s.temperature, 1e30) if s.temperature > 0 else 1,
            Rule.TOP_P: s.top_p if s.top_p < 1 else math.inf,
            Rule.FLOOR: math.log(s.min_p) if s.min_p > 1e-37 else -math.inf,
            Rule.REPETITION: s.repetition_penalty,
            Rule.FREQUENCY: s.frequency_penalty,
            Rule.PRESENCE: s.presence_penalty,
        }
        changes: list[tuple[ArrayLike, ArrayLike]] = [
            (list(integers), list(integers.values())),
            (list(floats), _bits(list(floats.values()))),
            (len(Rule) + np.arange(len(logprobs.token_ids)), logprobs.token_ids),
        ]
        if _is_adjusted(new):
            counts = Counter(new.output)
            counts.update(dict.fromkeys(request.stop_token_ids, STOP_BIT))
            changes += [
                (np.add(list(counts), state.counts_at), list(counts.values())),
                (np.add(list(s.logit_bias), state.biases_at), _bits(list(s.logit_bias.values()))),
            ]
        return [_patch(new.req_index, columns, values) for columns, values in changes]

    def _state_for(self, new: NewSequence) -> SequenceState:
        plan, request = self._plan, new.request
        tokens, logprobs = request.prompt + new.output, request.logprobs or Logprobs()
        _require(
            0 <= new.req_index < plan.max_running_requests, "the request index is outside the plan"
        )
        _require(len(tokens) <= plan.context_length, "the sequence is longer than the context")
        _require(0 <= new.cached < len(tokens), "the last token cannot be cached")
        ids = [*tokens, *request.sampling.logit_bias, *request.stop_token_ids, *logprobs.token_ids]
        _require(_are_below(ids, plan.vocab.config_size), "a token id is outside the vocabulary")
        _require(
            _are_below([logprobs.top, len(logprobs.token_ids)], MAX_TOP_LOGPROBS + 1),
            "too many logprobs are asked for",
        )
        return SequenceState(tokens, new.cached, 0, request.logprobs)

    def _check(
        self, scheduled: list[ScheduledSequence], admitted: dict[int, SequenceState]
    ) -> None:
        plan = self._plan
        _require(
            len({seq.req_index for seq in scheduled}) == len(scheduled),
            "a sequence is scheduled twice",
        )
        nodes = 0
        for seq in scheduled:
            _require(
                0 <= seq.req_index < plan.max_running_requests,
                "the request index is outside the plan",
            )
            seq_state = admitted.get(seq.req_index) or self._seq_states[seq.req_index]
            end, pages = seq_state.computed + seq.rows, seq_state.pages + len(seq.pages)
            known, size = len(seq_state.tokens) + len(seq.tokens), _tree_size(seq, seq_state)
            _require(known <= plan.context_length, "the sequence is longer than the context")
            ids = seq.tokens + [token for token, _ in seq.tree]
            _require(
                _are_below(ids, plan.vocab.config_size), "a token id is outside the vocabulary"
            )
            has_rows = seq.rows > 0 or (seq.rows == 0 and seq.tree)
            _require(has_rows and end <= known, "a sequence passes the known tokens")
            can_sample = seq.rows and end == known < plan.context_length
            _require(can_sample or not seq.sample, "a sequence cannot sample here")
            last = min(seq.rows, known - seq_state.computed - 1)
            can_score = (
                seq_state.logprobs and 0 <= seq.score_from < seq.score_from + seq.scored <= last
            )
            _require(can_score or not seq.scored, "a sequence cannot score these rows")
            _require(_are_below(seq.pages, plan.pages), "a page is outside the pool")
            _require(end + size <= pages * plan.kv.page_size, "a sequence passes its pages")
            _require(pages <= plan.pages_per_sequence, "a sequence has more pages than the context")
            nodes += size
        rows, logit_rows = max_batch_tokens(scheduled), sum(seq.logit_rows for seq in scheduled)
        _require(rows > 0, "the step is empty")
        _require(rows <= plan.max_batch_tokens, "the step has more rows than the plan")
        _require(logit_rows <= plan.logit_rows, "the step has more logit rows than the plan")
        _require(nodes <= self.most_nodes, "the step's trees have more nodes than the plan")


def max_batch_tokens(scheduled: list[ScheduledSequence]) -> int:
    return sum(seq.rows + len(seq.tree) for seq in scheduled)


def _tree_size(seq: ScheduledSequence, seq_state: SequenceState) -> int:
    """The sequence's nodes, once it has the run's."""
    if not seq.tree:
        return 0
    _require(
        seq.rows or (seq_state.computed and seq_state.accepted < 0),
        "a sequence has no tree to add to",
    )
    earlier = 0 if seq.rows else len(seq_state.parents)
    in_order = all(-1 <= parent < node for node, (_, parent) in enumerate(seq.tree, earlier))
    _require(in_order, "a node comes before its parent")
    return earlier + len(seq.tree)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def _are_below(values: list[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def _is_adjusted(new: NewSequence) -> bool:
    request, s = new.request, new.request.sampling
    penalties = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
    return bool(penalties != (1, 0, 0) or s.logit_bias or request.min_new_tokens)


def _bits(values: list[float]) -> Int32Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).view(np.int32)


def _patch(seq_state: int, columns: ArrayLike, values: ArrayLike) -> Int32Array:
    data = np.asarray(values, np.int64)
    return np.column_stack([np.full_like(data, seq_state), columns, data]).astype(np.int32)
