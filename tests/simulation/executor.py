"""A fake executor whose KV is a hash of the prefix, so that any wrong page gives a wrong token."""

import zlib
from collections import deque
from dataclasses import dataclass
from itertools import accumulate

from ferrule.protocol.messages import Finish
from ferrule.protocol.request import Request
from ferrule.protocol.step import Outcome, Result, Score

VOCAB = 12
POISON = -1  # stands for NaN: it spreads to every later slot


def root(request):
    return zlib.crc32(request.cache_salt.encode())


def next_kv(previous, token):
    return POISON if previous == POISON else hash((previous, token))


def score(kv):
    return Score(-float(hash(tuple(kv)) % 1_000_003))


def sample(kv, request, choice):
    return hash((*kv, request.sampling.seed, choice)) % VOCAB


def answer(request, choice):
    """The output, its scores, the prompt's scores and the finish, with no page or step involved."""
    kv = list(accumulate(request.prompt, next_kv, initial=root(request)))[1:]
    start = request.logprobs and request.logprobs.prompt_start
    prompt_scores = [score(kv[:position]) for position in range(start or len(kv), len(kv))]
    tokens, scores = [], []
    while len(tokens) < request.max_new_tokens:
        tokens.append(token := sample(kv, request, choice))
        scores += [score(kv)] if request.logprobs else []
        if token in request.stop_token_ids:
            return tokens, scores, prompt_scores, Finish("stop", token)
        kv.append(next_kv(kv[-1], token))
    return tokens, scores, prompt_scores, Finish("length")


@dataclass
class Seat:
    request: Request
    choice: int
    tokens: list
    computed: int
    pages: list
    sequence_id: int | None = None
    accepted: int = 0  # guesses, which `computed` leaves out


class FakeExecutor:
    """Checks each step as it is given, and runs it only when its outcome is asked for."""

    def __init__(self, plan, fails=lambda run: False):
        self.plan = plan
        self.fails = fails
        self.accepts = lambda most: most
        self.size = plan.kv.page_size
        self.slots = [0] * (plan.mesh.groups * plan.pages * self.size)  # one pool after the other
        self.most_dispatched = 0
        self.seats = {}
        self.berths = {}
        self.committed = set(range(plan.mesh.groups * plan.pages))
        self.steps = deque()  # in flight
        self.flights = deque()  # for each step, (run, seat, first row, page table) of each run

    def forward(self, step):
        for admit in step.admits:
            tokens = admit.request.prompt + admit.output
            assert 0 <= admit.seat < self.plan.seats * self.plan.mesh.groups, "no such seat"
            imported = self.plan.transfers and admit.cached == len(tokens) - 1
            assert admit.cached % self.size == 0 or imported, "a cache hit ends inside a page"
            assert admit.cached < len(tokens), "a cache hit covers the last token"
            assert any(run.seat == admit.seat for run in step.runs), "an admit has no run"
            self.seats[admit.seat] = Seat(admit.request, admit.choice, tokens, admit.cached, [])
        work = []
        for run in step.runs:
            seat = self.seats[run.seat]
            assert seat.sequence_id in (None, run.sequence_id), "a run is on another's seat"
            seat.sequence_id = run.sequence_id
            assert all(0 <= page < self.plan.pages for page in run.pages), "no such page"
            first_page = run.seat // self.plan.seats * self.plan.pages
            seat.pages = seat.pages + [first_page + page for page in run.pages]
            work.append((run, seat, seat.computed, seat.pages))
            seat.computed += run.rows
            needed = self.plan.kv.pages_for(seat.computed)
            most = self.plan.pages_per_seat if self.plan.speculation else needed
            assert needed <= len(seat.pages) <= most, "wrong count of pages"
        assert work or step.imports or step.exports, "an empty step"
        self.steps.append(step)
        for group in range(self.plan.mesh.groups):
            self._check_limits([item for item in work if item[0].seat // self.plan.seats == group])
        self.flights.append(work)
        self._check_writes()

    def _check_limits(self, work):
        plan = self.plan
        runs = [run for run, *_ in work]
        prompt_rows = sum(
            max(0, min(start + run.rows, len(seat.request.prompt)) - start)
            for run, seat, start, _ in work
        )
        dispatched = -(-sum(run.rows + run.spare for run in runs) // plan.mesh.group_size)
        self.most_dispatched = max(self.most_dispatched, dispatched)
        assert len({run.seat for run in runs}) == len(runs), "a seat runs twice"
        assert sum(run.rows + run.spare for run in runs) <= plan.step_rows, "over step_rows"
        assert prompt_rows <= plan.prefill_rows, "over prefill_rows"
        assert sum(run.logit_rows + run.spare for run in runs) <= plan.logit_rows, "over logit_rows"
        for run, _, start, _ in work:
            assert 0 < run.rows <= plan.context_length - start, "outside the context"
            assert 0 <= run.score_from <= run.rows - run.scored, "scores outside the run"

    def _check_writes(self):
        """A page that one sequence is writing is in no other's table, in any step in flight."""
        everything = [item for work in self.flights for item in work]
        writers = {
            page: seat
            for _, seat, start, pages in everything
            for page in pages[(start + seat.accepted) // self.size :]
        }
        for _, seat, _, pages in everything:
            assert len(set(pages)) == len(pages), "a page is in a table twice"
            assert all(writers.get(page, seat) is seat for page in pages), (
                "a shared page is written"
            )

    def pinned(self):
        return {page for work in self.flights for *_, pages in work for page in pages}

    def outcome(self, seconds):
        step, size = self.steps.popleft(), self.size
        for page, berth in step.imports:
            self.slots[page * size : (page + 1) * size] = self.berths.pop(berth)
        results = [self._speculate(*item) for item in self.flights.popleft()]
        for page, berth in step.exports:
            self.berths[berth] = self.slots[page * size : (page + 1) * size]
        return Outcome(results, seconds)

    def _speculate(self, run, seat, start, pages):
        """Wrong guesses spoil every spare slot. Right ones are as further runs of one row."""
        start += seat.accepted
        for slot in range(start + 1, start + 1 + run.spare):
            self.slots[pages[slot // self.size] * self.size + slot % self.size] = POISON
        result = self._run(run, seat, start, pages)
        depth = run.spare and self.accepts(min(run.spare, self.plan.speculation.depth))
        for position in range(start + 1, start + 1 + depth):
            if result.fault or result.tokens[-1] in seat.request.stop_token_ids:
                break
            more = self._run(run, seat, position, pages)
            result = Result(
                result.tokens + more.tokens, result.scores + more.scores, [], more.fault
            )
            seat.accepted += 1
        return result

    def _run(self, run, seat, start, pages):
        request, size, end = seat.request, self.size, start + run.rows
        assert end <= len(seat.tokens), "a run passes the known tokens"
        fault = self.fails(run)
        kv = [value for page in pages for value in self.slots[page * size : (page + 1) * size]]
        del kv[start:]
        for position in range(start, end):
            previous = POISON if fault else kv[-1] if kv else root(request)
            kv.append(next_kv(previous, seat.tokens[position]))
            self.slots[pages[position // size] * size + position % size] = kv[-1]
        first = start + run.score_from
        result = Result(prompt_scores=[score(kv[: first + row + 1]) for row in range(run.scored)])
        if run.sample:
            assert end == len(seat.tokens), "a sample before the newest token"
            assert end < len(request.prompt) + request.max_new_tokens, "past max_new_tokens"
            result.tokens = [sample(kv, request, seat.choice)]
            result.scores = [score(kv)] if request.logprobs else []
            seat.tokens += result.tokens
        return Result(fault="not finite") if fault else result
