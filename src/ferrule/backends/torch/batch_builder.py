"""The host's record of each seat: it checks a step against the plan, and turns it into words."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrule.backends.torch.batch import (
    DRAW_WORDS,
    NO_LIMIT,
    SAMPLE,
    STOP_BIT,
    Rule,
    Shape,
    Span,
    State,
    Tiling,
    Words,
    batch_words,
    carve,
    places_within,
)
from ferrule.backends.torch.cache import scratch_slot, zero_slot
from ferrule.protocol.noise import noise_key
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import MAX_TOP_LOGPROBS, Logprobs
from ferrule.protocol.step import Admit, Run, Step

Draw = tuple[int, int, int, int]  # a row of Batch.draws


@dataclass
class Seat:
    tokens: list[int] = field(default_factory=list)  # -1 - seat for those that the device sampled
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
    picks: list[int] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    # For each row that is a node: its position, and its parent's index in the seat's pages.
    node_positions: list[int] = field(default_factory=list)
    parent_indexes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """A step, ready to go to the device."""

    runs: list[Run]
    shape: Shape
    words: Words  # the batch's arrays
    patches: Words  # (seat, column, value): changes to the State
    cleared: list[int]  # seats whose counts and biases must be zeroed before the patches
    spans: Words  # in the order of the rows
    firsts: list[int]  # for each run, in the step's order: its first row,
    logit_ends: list[int]  # where its logit rows end,
    logprobs: list[Logprobs | None]  # and what it wants


class Seats:
    def __init__(self, plan: Plan, state: State, tiling: Tiling) -> None:
        self._plan, self._state, self._tiling = plan, state, tiling
        self._seats = [Seat() for _ in range(plan.seats)]
        self.pages = np.zeros((plan.seats, plan.pages_per_seat), np.int32)
        # A step also lists the earlier nodes of the trees that it adds to.
        earlier = plan.seats * plan.speculation.slots if plan.speculation else 0
        self.most_nodes = plan.step_rows + earlier

    def lay_out(self, step: Step, bucket: Shape | None) -> Layout:
        """Raises ValueError, and changes nothing, unless the step fits the plan and the seats."""
        admitted = {admit.seat: self._seat_for(admit) for admit in step.admits}
        _require(len(admitted) == len(step.admits), "a seat is taken twice")
        self._check(step.runs, admitted)
        for index, seat in admitted.items():
            self._seats[index] = seat
        patches = [patch for admit in step.admits for patch in self._admission(admit)]
        patches += [self._add_pages(run) for run in step.runs if run.pages]

        short: list[Run] = []
        others: list[Run] = []
        for run in step.runs:
            is_short = bucket or self._tiling.is_short(run.rows + len(run.tree))
            (short if is_short else others).append(run)
        lists = Lists()
        spans = {run.seat: self._advance(run, lists) for run in short + others}
        for run in step.runs:
            self._pick(run, spans[run.seat], lists)

        table = np.array(list(spans.values()), np.int32)
        return Layout(
            step.runs,
            *self._pack(table, len(short), lists, bucket),
            np.concatenate([np.empty((0, 3), np.int32), *patches]),
            [admit.seat for admit in step.admits if _is_adjusted(admit)],
            table,
            [spans[run.seat].first for run in step.runs],
            list(accumulate(run.logit_rows for run in step.runs)),
            [self._seats[run.seat].logprobs for run in step.runs],
        )

    def note_samples(self, runs: list[Run]) -> None:
        for run in runs:
            if run.sample:
                self._seats[run.seat].tokens.append(-1 - run.seat)

    def accept(self, layout: Layout, nodes: Mapping[int, int]) -> tuple[list[Draw], Words]:
        """The draws after these nodes of a sampled step, and the slots to copy: [from, to].

        Raises ValueError, and changes nothing, unless each can be followed.
        """
        for index, node in nodes.items():
            _require(0 <= index < len(layout.runs), "the run is outside the step")
            run = layout.runs[index]
            seat = self._seats[run.seat]
            _require(run.sample and 0 <= node < len(run.tree), "a run has no such node to follow")
            _require(seat.parents[node] == seat.accepted, "a node's parent is not the newest row")
            _require(len(seat.tokens) < self._plan.context_length, "a run cannot sample here")
        draws, moves = [], []
        for index, node in nodes.items():
            run = layout.runs[index]
            seat = self._seats[run.seat]
            if distance := node + 1 - seat.depths[node]:
                moves.append((run.seat, seat.computed + distance, seat.computed))
            logit_row = layout.logit_ends[index] - len(run.tree) + node
            draws.append((logit_row, run.seat, len(seat.tokens), SAMPLE))
            seat.computed, seat.accepted = seat.computed + 1, node
            seat.tokens.append(-1 - run.seat)
        table = np.array(moves, np.int32).reshape(-1, 3).T
        return draws, self._slots(table[0], table[1:])

    def padding(self, shape: Shape) -> Words:
        """A batch of nothing: its rows write to the scratch page, and its tiles are empty."""
        words = np.zeros(batch_words(shape), np.int32)
        arrays = carve(words, shape)
        arrays["slots"][:] = arrays["picked_slots"][:] = scratch_slot(self._plan)
        return words

    def _pack(
        self, spans: Words, short: int, lists: Lists, bucket: Shape | None
    ) -> tuple[Shape, Words]:
        seats, _, rows, plain, starts, earlier, _ = spans.T
        seats, places = seats.repeat(rows), places_within(rows)
        indexes = (starts + earlier).repeat(rows) + places
        positions, before, are_nodes = indexes.copy(), indexes - 1, places >= plain.repeat(rows)
        positions[are_nodes], before[are_nodes] = lists.node_positions, lists.parent_indexes
        slots = self._slots(seats, indexes)
        narrow = self._tiling.cut(spans[:short], self._tiling.narrow)
        wide = self._tiling.cut(spans[short:], self._tiling.wide)
        counts = len(narrow), len(wide), len(lists.picks), len(lists.parents)
        shape = bucket or Shape(len(slots), int(rows[:short].sum()), *counts)
        words = self.padding(shape)
        arrays = carve(words, shape)
        for name, values in {
            "tokens": np.array(lists.tokens),
            "positions": positions,
            "slots": slots,
            "recalls": np.where(positions, self._slots(seats, before), zero_slot(self._plan)),
            "narrow_tiles": narrow,
            "wide_tiles": wide,
            "parents": np.array(lists.parents),
            "picks": np.array(lists.picks),
            "picked_slots": slots[lists.picks],
            "draws": np.array(lists.draws).reshape(-1, DRAW_WORDS),
        }.items():
            arrays[name][: len(values)] = values
        return shape, words

    def _slots(self, seats: Words, indexes: NDArray[np.integer]) -> Words:
        pages, places = np.divmod(indexes, self._plan.kv.page_size)
        slots: Words = self.pages[seats, pages] * self._plan.kv.page_size + places
        return slots

    def _advance(self, run: Run, lists: Lists) -> Span:
        """Lists the run's rows and nodes, and gives them to its seat."""
        seat = self._seats[run.seat]
        if run.rows:
            seat.parents, seat.depths, seat.accepted = [], [], -1
        rows = len(lists.tokens), run.rows + len(run.tree), run.rows
        span = Span(run.seat, *rows, seat.computed, len(seat.parents), len(lists.parents))
        seat.tokens += run.tokens
        seat.computed += run.rows
        lists.tokens += seat.tokens[span.start : seat.computed]
        for token, parent in run.tree:
            seat.parents.append(parent)
            seat.depths.append(1 + (seat.depths[parent] if parent >= 0 else 0))
            lists.tokens.append(token)
            lists.node_positions.append(seat.computed - 1 + seat.depths[-1])
            lists.parent_indexes.append(seat.computed + parent)
        lists.parents += seat.parents
        return span

    def _pick(self, run: Run, span: Span, lists: Lists) -> None:
        """Lists the run's logit rows and draws."""
        tokens = self._seats[run.seat].tokens
        scored = range(run.score_from, run.score_from + run.scored)
        targets = [(row, tokens[span.start + row + 1]) for row in scored]
        for row, target in targets + [(run.rows - 1, SAMPLE)] * run.sample:
            lists.draws.append((len(lists.picks), run.seat, span.start + row + 1, target))
            lists.picks.append(span.first + row)
        lists.picks += range(span.first + span.plain, span.first + span.rows)

    def _add_pages(self, run: Run) -> Words:
        seat = self._seats[run.seat]
        places = np.arange(seat.pages, seat.pages + len(run.pages))
        self.pages[run.seat, places] = run.pages
        seat.pages += len(run.pages)
        return _patch(run.seat, self._state.pages_at + places, run.pages)

    def _admission(self, admit: Admit) -> list[Words]:
        request, state = admit.request, self._state
        s, logprobs = request.sampling, request.logprobs or Logprobs()
        key = noise_key(s.seed, admit.choice)
        integers = {
            Rule.RANDOM: s.temperature > 0 and s.top_k != 1,
            Rule.TOP_K: s.top_k or NO_LIMIT,
            Rule.KEY_LOW: key & 0xFFFFFFFF,
            Rule.KEY_HIGH: key >> 32,
            Rule.ADJUSTED: _is_adjusted(admit),
            Rule.BAN_UNTIL: min(len(request.prompt) + request.min_new_tokens, NO_LIMIT),
            Rule.SCORED: request.logprobs is not None,
            Rule.TOP: min(logprobs.top, self._plan.vocab.config_size),
            Rule.NAMED: len(logprobs.token_ids),
        }
        floats = {
            Rule.COLDNESS: 1 / min(s.temperature, 1e30) if s.temperature > 0 else 1,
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
        if _is_adjusted(admit):
            counts = Counter(admit.output)
            counts.update(dict.fromkeys(request.stop_token_ids, STOP_BIT))
            changes += [
                (np.add(list(counts), state.counts_at), list(counts.values())),
                (np.add(list(s.logit_bias), state.biases_at), _bits(list(s.logit_bias.values()))),
            ]
        return [_patch(admit.seat, columns, values) for columns, values in changes]

    def _seat_for(self, admit: Admit) -> Seat:
        plan, request = self._plan, admit.request
        tokens, logprobs = request.prompt + admit.output, request.logprobs or Logprobs()
        _require(0 <= admit.seat < plan.seats, "the seat is outside the plan")
        _require(len(tokens) <= plan.context_length, "the sequence is longer than the context")
        _require(0 <= admit.cached < len(tokens), "the last token cannot be cached")
        ids = [*tokens, *request.sampling.logit_bias, *request.stop_token_ids, *logprobs.token_ids]
        _require(_are_below(ids, plan.vocab.config_size), "a token id is outside the vocabulary")
        _require(
            _are_below([logprobs.top, len(logprobs.token_ids)], MAX_TOP_LOGPROBS + 1),
            "too many logprobs are asked for",
        )
        return Seat(tokens, admit.cached, 0, request.logprobs)

    def _check(self, runs: list[Run], admitted: dict[int, Seat]) -> None:
        plan = self._plan
        _require(len({run.seat for run in runs}) == len(runs), "a seat has two runs")
        nodes = 0
        for run in runs:
            _require(0 <= run.seat < plan.seats, "the seat is outside the plan")
            seat = admitted.get(run.seat) or self._seats[run.seat]
            end, pages = seat.computed + run.rows, seat.pages + len(run.pages)
            known, size = len(seat.tokens) + len(run.tokens), _tree_size(run, seat)
            _require(known <= plan.context_length, "the sequence is longer than the context")
            ids = run.tokens + [token for token, _ in run.tree]
            _require(
                _are_below(ids, plan.vocab.config_size), "a token id is outside the vocabulary"
            )
            has_rows = run.rows > 0 or (run.rows == 0 and run.tree)
            _require(has_rows and end <= known, "a run passes the known tokens")
            can_sample = run.rows and end == known < plan.context_length
            _require(can_sample or not run.sample, "a run cannot sample here")
            last = min(run.rows, known - seat.computed - 1)
            can_score = seat.logprobs and 0 <= run.score_from < run.score_from + run.scored <= last
            _require(can_score or not run.scored, "a run cannot score these rows")
            _require(_are_below(run.pages, plan.pages), "a page is outside the pool")
            _require(end + size <= pages * plan.kv.page_size, "a run passes its pages")
            _require(pages <= plan.pages_per_seat, "a seat has more pages than the context")
            nodes += size
        rows, logit_rows = step_rows(runs), sum(run.logit_rows for run in runs)
        _require(rows > 0, "the step is empty")
        _require(rows <= plan.step_rows, "the step has more rows than the plan")
        _require(logit_rows <= plan.logit_rows, "the step has more logit rows than the plan")
        _require(nodes <= self.most_nodes, "the step's trees have more nodes than the plan")


def step_rows(runs: list[Run]) -> int:
    return sum(run.rows + len(run.tree) for run in runs)


def _tree_size(run: Run, seat: Seat) -> int:
    """The seat's nodes, once it has the run's."""
    if not run.tree:
        return 0
    _require(run.rows or (seat.computed and seat.accepted < 0), "a seat has no tree to add to")
    earlier = 0 if run.rows else len(seat.parents)
    in_order = all(-1 <= parent < node for node, (_, parent) in enumerate(run.tree, earlier))
    _require(in_order, "a node comes before its parent")
    return earlier + len(run.tree)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def _are_below(values: list[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def _is_adjusted(admit: Admit) -> bool:
    request, s = admit.request, admit.request.sampling
    penalties = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
    return bool(penalties != (1, 0, 0) or s.logit_bias or request.min_new_tokens)


def _bits(values: list[float]) -> Words:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).view(np.int32)


def _patch(seat: int, columns: ArrayLike, values: ArrayLike) -> Words:
    words = np.asarray(values, np.int64)
    return np.column_stack([np.full_like(words, seat), columns, words]).astype(np.int32)
