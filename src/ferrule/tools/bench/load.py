"""Sends requests at a rate and under a cap, and times each one's tokens."""

import asyncio
import math
import random
from array import array
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

from tqdm import tqdm

from ferrule.tools.bench.client import BenchFailed, Client
from ferrule.tools.bench.protocols import BenchRequest, Protocol, generate

REFRESH_S = 0.2


@dataclass
class BenchOutcome:
    """Its clock starts when it is sent, so a wait under the concurrency cap is not latency."""

    prompt_tokens: int
    output_tokens: int | None = None  # None if the server did not say
    text: str = ""
    ttft_s: float = 0.0
    latency_s: float = 0.0
    itl_s: "array[float]" = field(default_factory=lambda: array("d"))
    error: str | None = None
    truncated: bool = False


@dataclass(frozen=True)
class BenchLoad:
    rate: float = math.inf
    concurrency: int | None = None


@dataclass(frozen=True)
class BenchRun:
    outcomes: list[BenchOutcome]  # in the order of the requests
    duration_s: float
    peak_concurrency: int
    first_error: str | None

    @property
    def successes(self) -> list[BenchOutcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]


@dataclass(frozen=True)
class Sender:
    client: Client
    protocol: Protocol
    timeout_s: float

    async def run(
        self, requests: Sequence[BenchRequest], load: BenchLoad, seed: int = 0
    ) -> BenchRun:
        """Arrivals are a Poisson process, kept to its schedule however slow the server is."""
        slots = asyncio.Semaphore(load.concurrency or len(requests))
        rng = random.Random(seed)
        bar = tqdm(total=len(requests), unit="req", leave=False, disable=None)  # only on a terminal
        errors: list[str] = []
        done = running = peak = 0

        async def when_free(request: BenchRequest) -> BenchOutcome:
            nonlocal done, running, peak
            async with slots:
                running += 1
                peak = max(peak, running)
                outcome = await self.send(request)
                running -= 1
            done += 1
            if outcome.error:
                errors.append(outcome.error)
            return outcome

        async def show_progress() -> None:
            while not bar.disable:
                bar.n = done
                bar.set_postfix_str(f"{running} running, {len(errors)} failed")
                await asyncio.sleep(REFRESH_S)

        due_s = start_s = perf_counter()
        tasks, progress = [], asyncio.create_task(show_progress())
        try:
            async with asyncio.TaskGroup() as group:
                for request in requests:
                    # Even a sleep of 0 waits a turn of a busy loop, and would thin out a burst.
                    if (wait_s := due_s - perf_counter()) > 0:
                        await asyncio.sleep(wait_s)
                    tasks.append(group.create_task(when_free(request)))
                    due_s += rng.expovariate(load.rate)
        finally:
            progress.cancel()
            bar.close()
        outcomes = [task.result() for task in tasks]
        return BenchRun(outcomes, perf_counter() - start_s, peak, next(iter(errors), None))

    async def send(self, request: BenchRequest) -> BenchOutcome:
        outcome, texts = BenchOutcome(request.prompt_tokens), []
        pieces = generate(self.client, self.protocol.route, self.protocol.body(request))
        start_s, last_s = perf_counter(), None
        try:
            async with asyncio.timeout(self.timeout_s), aclosing(pieces):
                async for piece in pieces:
                    now_s, text = perf_counter(), piece.reasoning + piece.text
                    total, before = piece.counts.completion_tokens, outcome.output_tokens
                    # A lone count at the end of a stream sums it up, and brings no token.
                    counted = total is not None and (before is not None or last_s is None)
                    new = (total or 0) - (before or 0) if counted else int(bool(text))
                    if new > 0:
                        if last_s is None:
                            outcome.ttft_s = now_s - start_s
                        else:  # Tokens that come together, as drafted ones do, share the gap.
                            outcome.itl_s.extend([(now_s - last_s) / new] * new)
                        last_s = now_s
                    texts.append(text)
                    outcome.truncated |= piece.truncated
                    outcome.output_tokens = before if total is None else total
                    outcome.prompt_tokens = piece.counts.prompt_tokens or outcome.prompt_tokens
        except BenchFailed as error:
            outcome.error = str(error)
        except TimeoutError:
            outcome.error = f"The answer took over {self.timeout_s:g} s, the limit of --timeout."
        outcome.text, outcome.latency_s = "".join(texts), perf_counter() - start_s
        if last_s is None or not self.protocol.stream:
            outcome.ttft_s = outcome.latency_s
        return outcome
