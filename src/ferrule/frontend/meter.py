"""Counts and times what the Service does, for the log and for metrics."""

import logging
from collections.abc import Callable
from time import monotonic

from ferrule.core.messages import Load, Update
from ferrule.core.plan import Plan
from ferrule.core.settings import Settings
from ferrule.frontend.jobs import Latency, Stats
from ferrule.frontend.sequence import Sequence

log = logging.getLogger("ferrule")
LOGGED_TOKENS = 512


class Meter:
    def __init__(
        self,
        settings: Settings,
        observe: Callable[[Latency, float], None],
        spell: Callable[[list[int]], object],
    ) -> None:
        """`spell` gives what --log-requests shows for some tokens."""
        self.stats = Stats()
        self._settings = settings
        self._observe = observe
        self._spell = spell
        self._steps = self._live = 0
        self._window_began_s: float | None = None  # None while idle
        self._tokens_before_window = 0

    def arrived(self, sequence: Sequence) -> None:
        self._live += 1
        if self._window_began_s is None:
            self._open_window(sequence.arrived_s)
        job = sequence.job
        if self._settings.log_requests and job.choice == 0:
            request = job.request
            log.info(
                "Receive: rid=%.200r, max_new_tokens=%d, %.1000r, prompt=%s",
                job.request_id,
                request.max_new_tokens,
                request.sampling,
                self._quote(request.prompt),
            )

    def admitted(self, sequence: Sequence, now_s: float) -> None:
        if sequence.queued:
            sequence.queued = False
            sequence.lane.seated += 1
            self._observe("queue", now_s - sequence.arrived_s)

    def advanced(self, sequence: Sequence, tokens: int, now_s: float) -> None:
        """The sequence got more tokens, or finished a prompt that asked for none."""
        self.stats.generated_tokens += tokens
        if sequence.last_token_s is None:
            self.stats.prompt_tokens += len(sequence.job.request.prompt)
            self.stats.cached_tokens += sequence.cached_tokens
            self._observe("first_token", now_s - sequence.arrived_s)
        else:
            for _ in range(tokens):
                self._observe("inter_token", (now_s - sequence.last_token_s) / tokens)
        sequence.last_token_s = now_s

    def verified(self, sequence: Sequence, update: Update) -> None:
        sequence.guesses = sequence.guesses.after(update)
        self.stats.guesses = self.stats.guesses.after(update)

    def ended(self, sequence: Sequence) -> None:
        assert sequence.finish
        self.stats.sequences += 1
        sequence.lane.seated -= not sequence.queued
        self._live -= 1
        if not self._live:
            self._window_began_s, self.stats.tokens_per_s = None, 0.0
        if sequence.finish.kind == "abort":
            self.stats.aborts += 1
        else:
            self._observe("end_to_end", monotonic() - sequence.arrived_s)
        if self._settings.log_requests:
            job = sequence.job
            log.info(
                "Finish: rid=%.200r, choice=%d, reason=%s, output=%s",
                job.request_id,
                job.choice,
                sequence.finish.kind,
                self._quote(sequence.tokens),
            )

    def stepped(self, load: Load, plan: Plan, now_s: float) -> None:
        self._steps += 1
        if self._steps < self._settings.decode_log_interval or self._window_began_s is None:
            return
        tokens = self.stats.generated_tokens - self._tokens_before_window
        self.stats.tokens_per_s = tokens / (now_s - self._window_began_s)
        self._open_window(now_s)
        log.info(
            "Decode batch, #running-req: %d, #token: %d, token usage: %.2f, "
            "gen throughput (token/s): %.2f, #queue-req: %d",
            load.running,
            load.used_pages * plan.kv.page_size,
            load.used_pages / (plan.pages * plan.mesh.groups),
            self.stats.tokens_per_s,
            load.waiting,
        )

    def _open_window(self, now_s: float) -> None:
        self._window_began_s = now_s
        self._tokens_before_window = self.stats.generated_tokens
        self._steps = 0

    def _quote(self, tokens: list[int]) -> str:
        # repr escapes newlines and terminal codes, so that a user's text cannot forge a line.
        shown = repr(self._spell(tokens[:LOGGED_TOKENS]))
        return f"{shown}{'...' * (len(tokens) > LOGGED_TOKENS)} ({len(tokens)} tokens)"
