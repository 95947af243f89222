"""A fake executor whose KV is a hash of the prefix, so that any wrong page gives a wrong token."""

import zlib
from collections import deque
from dataclasses import dataclass
from itertools import accumulate

from ferrule.protocol.messages import Finish
from ferrule.protocol.request import Request
from ferrule.protocol.step import SequenceOutput, StepOutput, TokenLogprobs

VOCAB = 12
POISON = -1  # stands for NaN: it spreads to every later slot


def root(request):
    return zlib.crc32(request.cache_key.salt.encode())


def next_kv(previous, token):
    return POISON if previous == POISON else hash((previous, token))


def score(kv):
    return TokenLogprobs(-float(hash(tuple(kv)) % 1_000_003))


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

    def __init__(self, plan, fails=lambda seq: False):
        self.plan = plan
        self.fails = fails
        self.accepts = lambda most: most
        self.size = plan.kv.page_size
        self.slots = [0] * (plan.mesh.groups * plan.pages * self.size)  # one pool after the other
        self.most_dispatched = 0
        self.max_running_requests = {}
        self.staging_buffers = {}
        self.committed = set(range(plan.mesh.groups * plan.pages))
        self.steps = deque()  # in flight
        self.in_flight = deque()  # for each step, (run, seat, first row, page table) of each run

    def forward(self, step):
        for new in step.new_sequences:
            tokens = new.request.prompt + new.output
            assert 0 <= new.req_index < self.plan.max_running_requests * self.plan.mesh.groups, (
                "no such seat"
            )
            imported = self.plan.transfers and new.cached == len(tokens) - 1
            assert new.cached % self.size == 0 or imported, "a cache hit ends inside a page"
            assert new.cached < len(tokens), "a cache hit covers the last token"
            assert any(seq.req_index == new.req_index for seq in step.scheduled), (
                "an admit has no run"
            )
            self.max_running_requests[new.req_index] = Seat(
                new.request, new.choice, tokens, new.cached, []
            )
        work = []
        for seq in step.scheduled:
            req_index = self.max_running_requests[seq.req_index]
            assert req_index.sequence_id in (None, seq.sequence_id), "a run is on another's seat"
            req_index.sequence_id = seq.sequence_id
            assert all(0 <= page < self.plan.pages for page in seq.pages), "no such page"
            first_page = seq.req_index // self.plan.max_running_requests * self.plan.pages
            req_index.pages = req_index.pages + [first_page + page for page in seq.pages]
            work.append((seq, req_index, req_index.computed, req_index.pages))
            req_index.computed += seq.rows
            needed = self.plan.kv.pages_for(req_index.computed)
            most = self.plan.pages_per_sequence if self.plan.speculation else needed
            assert needed <= len(req_index.pages) <= most, "wrong count of pages"
        assert work or step.imports or step.exports, "an empty step"
        self.steps.append(step)
        for group in range(self.plan.mesh.groups):
            self._check_limits(
                [
                    item
                    for item in work
                    if item[0].req_index // self.plan.max_running_requests == group
                ]
            )
        self.in_flight.append(work)
        self._check_writes()

    def _check_limits(self, work):
        plan = self.plan
        scheduled = [seq for seq, *_ in work]
        prompt_rows = sum(
            max(0, min(start + seq.rows, len(req_index.request.prompt)) - start)
            for seq, req_index, start, _ in work
        )
        dispatched = -(
            -sum(seq.rows + seq.lookahead_slots for seq in scheduled) // plan.mesh.group_size
        )
        self.most_dispatched = max(self.most_dispatched, dispatched)
        assert len({seq.req_index for seq in scheduled}) == len(scheduled), "a seat runs twice"
        assert sum(seq.rows + seq.lookahead_slots for seq in scheduled) <= plan.max_batch_tokens, (
            "over step_rows"
        )
        assert prompt_rows <= plan.max_prefill_tokens, "over prefill_rows"
        assert sum(seq.logit_rows + seq.lookahead_slots for seq in scheduled) <= plan.logit_rows, (
            "over logit_rows"
        )
        for seq, _, start, _ in work:
            assert 0 < seq.rows <= plan.context_length - start, "outside the context"
            assert 0 <= seq.score_from <= seq.rows - seq.scored, "scores outside the run"

    def _check_writes(self):
        """A page that one sequence is writing is in no other's table, in any step in flight."""
        everything = [item for work in self.in_flight for item in work]
        writers = {
            page: req_index
            for _, req_index, start, pages in everything
            for page in pages[(start + req_index.accepted) // self.size :]
        }
        for _, req_index, _, pages in everything:
            assert len(set(pages)) == len(pages), "a page is in a table twice"
            assert all(writers.get(page, req_index) is req_index for page in pages), (
                "a shared page is written"
            )

    def pinned(self):
        return {page for work in self.in_flight for *_, pages in work for page in pages}

    def step_output(self, seconds):
        step, size = self.steps.popleft(), self.size
        for page, staging_buffer in step.imports:
            self.slots[page * size : (page + 1) * size] = self.staging_buffers.pop(staging_buffer)
        results = [self._speculate(*item) for item in self.in_flight.popleft()]
        for page, staging_buffer in step.exports:
            self.staging_buffers[staging_buffer] = self.slots[page * size : (page + 1) * size]
        return StepOutput(results, seconds)

    def _speculate(self, seq, req_index, start, pages):
        """Wrong guesses spoil every spare slot. Right ones are as further runs of one row."""
        start += req_index.accepted
        for slot in range(start + 1, start + 1 + seq.lookahead_slots):
            self.slots[pages[slot // self.size] * self.size + slot % self.size] = POISON
        result = self._run(seq, req_index, start, pages)
        depth = seq.lookahead_slots and self.accepts(
            min(seq.lookahead_slots, self.plan.speculation.depth)
        )
        for position in range(start + 1, start + 1 + depth):
            if result.fault or result.tokens[-1] in req_index.request.stop_token_ids:
                break
            more = self._run(seq, req_index, position, pages)
            result = SequenceOutput(
                result.tokens + more.tokens, result.scores + more.scores, [], more.fault
            )
            req_index.accepted += 1
        return result

    def _run(self, seq, req_index, start, pages):
        request, size, end = req_index.request, self.size, start + seq.rows
        assert end <= len(req_index.tokens), "a run passes the known tokens"
        fault = self.fails(seq)
        kv = [value for page in pages for value in self.slots[page * size : (page + 1) * size]]
        del kv[start:]
        for position in range(start, end):
            previous = POISON if fault else kv[-1] if kv else root(request)
            kv.append(next_kv(previous, req_index.tokens[position]))
            self.slots[pages[position // size] * size + position % size] = kv[-1]
        first = start + seq.score_from
        result = SequenceOutput(
            prompt_scores=[score(kv[: first + row + 1]) for row in range(seq.scored)]
        )
        if seq.sample:
            assert end == len(req_index.tokens), "a sample before the newest token"
            assert end < len(request.prompt) + request.max_new_tokens, "past max_new_tokens"
            result.tokens = [sample(kv, request, req_index.choice)]
            result.scores = [score(kv)] if request.logprobs else []
            req_index.tokens += result.tokens
        return SequenceOutput(fault="not finite") if fault else result
