"""The host's record of each seat: it checks a step against the plan, and turns it into words."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ferrule.backends.noise import noise_key
from ferrule.backends.torch.batch import (
    NO_LIMIT,
    SAMPLE,
    STOP_BIT,
    Rule,
    Shape,
    State,
    Tiling,
    Words,
    batch_words,
    carve,
    places_within,
)
from ferrule.core.plan import Plan
from ferrule.core.request import MAX_TOP_LOGPROBS, Logprobs
from ferrule.core.step import Admit, Run, Step


@dataclass
class Seat:
    given: list[int] = field(default_factory=list)  # the tokens that came with the Admit
    known: int = 0  # with those sampled since, which only the device has
    computed: int = 0
    pages: int = 0
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class Layout:
    """A step, ready to go to the device."""

    shape: Shape
    words: Words  # the batch's arrays
    patches: Words  # (seat, column, value): changes to the State
    cleared: list[int]  # seats whose counts and biases must be zeroed before the patches
    spans: Words  # in the order of the rows
    firsts: list[int]  # for each run, in the step's order: its first row
    logprobs: list[Logprobs | None]  # and what it wants


class Seats:
    def __init__(self, plan: Plan, state: State, tiling: Tiling) -> None:
        self._plan, self._state, self._tiling = plan, state, tiling
        self._seats = [Seat() for _ in range(plan.seats)]
        self.pages = np.zeros((plan.seats, plan.pages_per_seat), np.int32)

    def lay_out(self, step: Step, bucket: Shape | None) -> Layout:
        """Raises ValueError, and changes nothing, unless the step fits the plan and the seats."""
        admitted = {admit.seat: self._seat_for(admit) for admit in step.admits}
        _require(len(admitted) == len(step.admits), "a seat is taken twice")
        self._check(step.runs, admitted)
        for index, seat in admitted.items():
            self._seats[index] = seat
        patches = [patch for admit in step.admits for patch in self._admission(admit)]
        patches += [self._add_pages(run) for run in step.runs if run.pages]

        short = [run for run in step.runs if bucket or self._tiling.is_short(run.rows)]
        others = [] if bucket else [r for r in step.runs if not self._tiling.is_short(r.rows)]
        tokens: list[int] = []
        spans, firsts = [], {}
        for run in short + others:
            seat = self._seats[run.seat]
            firsts[run.seat] = len(tokens)
            spans.append((run.seat, len(tokens), run.rows, run.rows, seat.computed))
            tokens += seat.given[seat.computed : seat.computed + run.rows] or [-1 - run.seat]
        draws = [draw for run in step.runs for draw in self._advance(run, firsts[run.seat])]

        table = np.array(spans, np.int32).reshape(-1, 5)
        shape, words = self._pack(table, len(short), tokens, draws, bucket)
        return Layout(
            shape,
            words,
            np.concatenate([np.empty((0, 3), np.int32), *patches]),
            [admit.seat for admit in step.admits if _is_adjusted(admit)],
            table,
            [firsts[run.seat] for run in step.runs],
            [self._seats[run.seat].logprobs for run in step.runs],
        )

    def padding(self, shape: Shape) -> Words:
        """A batch of nothing: its rows write to the scratch page, and its tiles are empty."""
        words = np.zeros(batch_words(shape), np.int32)
        carve(words, shape)["slots"][:] = self._plan.pages * self._plan.kv.page_size
        return words

    def _pack(
        self,
        spans: Words,
        short: int,
        tokens: list[int],
        draws: list[tuple[int, int, int, int]],
        bucket: Shape | None,
    ) -> tuple[Shape, Words]:
        seats, _, rows, _, starts = spans.T
        positions = starts.repeat(rows) + places_within(rows)
        page_size = self._plan.kv.page_size
        pages = self.pages[seats.repeat(rows), positions // page_size]
        narrow = self._tiling.cut(spans[:short], self._tiling.narrow)
        wide = self._tiling.cut(spans[short:], self._tiling.wide)
        drawn = np.array(draws, np.int32).reshape(-1, 4)
        short_rows = int(rows[:short].sum())
        shape = bucket or Shape(len(tokens), short_rows, len(narrow), len(wide), len(draws))
        words = self.padding(shape)
        arrays = carve(words, shape)
        for name, values in {
            "tokens": np.array(tokens),
            "positions": positions,
            "slots": pages * page_size + positions % page_size,
            "parents": np.arange(len(tokens)) - 1,
            "narrow_tiles": narrow,
            "wide_tiles": wide,
            "picks": drawn[:, 0],
            "draws": drawn[:, 1:],
        }.items():
            arrays[name][: len(values)] = values
        return shape, words

    def _advance(self, run: Run, first: int) -> list[tuple[int, int, int, int]]:
        """The run's draws: (row, seat, position, target)."""
        seat = self._seats[run.seat]
        after = seat.computed + 1
        scored = range(run.score_from, run.score_from + run.scored)
        draws = [(first + i, run.seat, after + i, seat.given[after + i]) for i in scored]
        if run.sample:
            draws.append((first + run.rows - 1, run.seat, seat.known, SAMPLE))
            seat.known += 1
        seat.computed += run.rows
        return draws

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
            counts = Counter(admit.output) + Counter(
                dict.fromkeys(request.stop_token_ids, STOP_BIT)
            )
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
        return Seat(tokens, len(tokens), admit.cached, 0, request.logprobs)

    def _check(self, runs: list[Run], admitted: dict[int, Seat]) -> None:
        plan = self._plan
        _require(len({run.seat for run in runs}) == len(runs), "a seat has two runs")
        for run in runs:
            _require(0 <= run.seat < plan.seats, "the seat is outside the plan")
            seat = admitted.get(run.seat) or self._seats[run.seat]
            end, pages = seat.computed + run.rows, seat.pages + len(run.pages)
            _require(seat.computed < end <= seat.known, "a run passes the known tokens")
            can_sample = end == seat.known < plan.context_length
            _require(can_sample or not run.sample, "a run cannot sample here")
            last = min(run.rows, len(seat.given) - seat.computed - 1)
            can_score = seat.logprobs and 0 <= run.score_from < run.score_from + run.scored <= last
            _require(can_score or not run.scored, "a run cannot score these rows")
            _require(_are_below(run.pages, plan.pages), "a page is outside the pool")
            _require(end <= pages * plan.kv.page_size, "a run passes its pages")
            _require(pages <= plan.pages_per_seat, "a seat has more pages than the context")
        rows, logit_rows = sum(run.rows for run in runs), sum(run.logit_rows for run in runs)
        _require(rows > 0, "the step is empty")
        _require(rows <= plan.step_rows, "the step has more rows than the plan")
        _require(logit_rows <= plan.logit_rows, "the step has more logit rows than the plan")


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
