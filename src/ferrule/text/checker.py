"""The front end's check of a grammar: a trial in another process, for as long as anyone awaits it.

Each grammar first gets a short trial. Only one that outlasts it queues for a long one, so that slow
grammars wait for each other and quick ones do not wait for them.
"""

import asyncio
import json
import signal
import sys
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from subprocess import PIPE, Popen
from time import monotonic

from ferrule.protocol.request import Grammar
from ferrule.text import trial
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest

REMEMBERED_TRIALS = 512  # more than one batch may hold, or it would try each again and again
SHORT_TRIALS, LONG_TRIALS = 2, 1  # at once: they share the cores with the model
_YIELD_S = 0.001  # for each of its characters, a grammar lets later ones go first for this long
# A grammar for the most tools needs nearly all of the usual time, and more on a slow machine.
_TOOL_CHARACTERS_PER_S, _MAX_TOOLS_COMPILE_S = 32 << 10, 8
_TOO_COMPLEX = (
    "the grammar is too complex: it nests too deeply, or needs too much time or memory to "
    "compile. Simplify it."
)

# Source, tenant and time limit. A quick verdict would tell of another tenant's grammar.
TrialKey = tuple[str, str, float]
Verdict = tuple[str, float]  # what is wrong, if anything, and the CPU seconds of the compilation


class _TrialQueue:
    """A semaphore at which tenants take turns, and a tenant's shorter grammars go first."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: dict[asyncio.Event, tuple[str, float]] = {}
        self._served_s: dict[str, float] = {}

    @asynccontextmanager
    async def turn(self, tenant: str, source: str) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiting[granted] = tenant, monotonic() + _YIELD_S * len(source)
        try:
            self._grant()
            await granted.wait()
            yield
        finally:
            if not self._waiting.pop(granted, None):
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        def rank(waiter: asyncio.Event) -> tuple[float, float]:
            tenant, due_s = self._waiting[waiter]
            return self._served_s.get(tenant, 0), due_s

        if self._free and self._waiting:
            first = min(self._waiting, key=rank)
            self._served_s[self._waiting.pop(first)[0]] = monotonic()
            self._free -= 1
            first.set()


class GrammarChecker:
    """For one model, on one event loop."""

    def __init__(self, tokenizer: Tokenizer, config_size: int, end_ids: frozenset[int]) -> None:
        special = (i for i in tokenizer.special_ids | end_ids if i < config_size)
        self._vocabulary = config_size, {tokenizer.token_text(i): i for i in special}
        self._verdicts: OrderedDict[TrialKey, Verdict] = OrderedDict()  # least recently used first
        self._trials: dict[TrialKey, asyncio.Task[Verdict]] = {}
        self._waiters: Counter[TrialKey] = Counter()
        self._short, self._long = _TrialQueue(SHORT_TRIALS), _TrialQueue(LONG_TRIALS)
        self._threads = ThreadPoolExecutor(SHORT_TRIALS + LONG_TRIALS, "trial")

    async def check(self, grammar: Grammar, field: str, tenant: str = "") -> Grammar:
        """Adds its `compile_s`. Refuses a grammar that is wrong, too costly, or fits no text."""
        tools_s = len(grammar.source) / _TOOL_CHARACTERS_PER_S if field == "tools" else 0
        key = grammar.source, tenant, max(trial.MAX_COMPILE_S, min(tools_s, _MAX_TOOLS_COMPILE_S))
        verdict = self._verdicts.pop(key, None) or await self._share_trial(key)
        self._verdicts[key] = problem, compile_s = verdict
        if len(self._verdicts) > REMEMBERED_TRIALS:
            self._verdicts.popitem(last=False)
        if problem:
            raise BadRequest(problem, field)
        return Grammar(grammar.source, compile_s)

    async def _share_trial(self, key: TrialKey) -> Verdict:
        if key not in self._trials:
            self._trials[key] = asyncio.create_task(self._judge(*key))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._trials[key])
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._trials.pop(key).cancel()

    async def _judge(self, source: str, tenant: str, longest_s: float) -> Verdict:
        for queue, limit_s in (
            (self._short, trial.SLOW_COMPILE_S),
            (self._long, longest_s),
        ):
            async with queue.turn(tenant, source):
                if verdict := await self._run_trial(source, limit_s):
                    return verdict
        return _TOO_COMPLEX, 0

    async def _run_trial(self, source: str, limit_s: float) -> Verdict | None:
        """None if it ran out of time."""
        question = json.dumps([source, *self._vocabulary, limit_s]).encode()
        process = _start_trial()
        try:
            # Shielded, because the thread also closes the pipes and reaps the process.
            ended = asyncio.wrap_future(self._threads.submit(process.communicate, question))
            answer, errors = await asyncio.shield(ended)
        finally:
            process.kill()
        if process.returncode < 0:
            return None if process.returncode == -signal.SIGPROF else (_TOO_COMPLEX, 0)
        if not answer:
            raise RuntimeError(f"A grammar's trial failed: {errors.decode(errors='replace')}")
        problem, compile_s = json.loads(answer)
        return problem and f"the grammar cannot be enforced: {problem}", compile_s


def _start_trial() -> Popen[bytes]:
    """In a session of its own: Ctrl-C is for the server, which lets requests finish."""
    command = [sys.executable, "-P", trial.__file__]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
