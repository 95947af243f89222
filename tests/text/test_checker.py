"""A grammar's trial lasts as long as someone awaits it, and slow ones delay only each other."""

import asyncio

import pytest

from ferrule.engine.limits import MAX_GRAMMARS
from ferrule.protocol.request import Grammar
from ferrule.text import checker as checker_module
from ferrule.text import trial
from ferrule.text.checker import SHORT_TRIALS, GrammarChecker
from ferrule.text.grammar import from_regex
from tests.support.service import until

QUICK = from_regex("a", "regex")


def slow(number):
    return from_regex("[pq]?" * 12_000 + str(number), "regex")


@pytest.fixture
def checker(sentencepiece):
    return GrammarChecker(sentencepiece, sentencepiece.size, frozenset())


@pytest.fixture
def processes(monkeypatch):
    started, start = [], checker_module._start_trial
    monkeypatch.setattr(
        checker_module, "_start_trial", lambda: started.append(start()) or started[-1]
    )
    return started


@pytest.fixture
def tried(monkeypatch):
    """Each trial's grammar. A `slow` one outlasts its short trial, and never ends its long."""
    sources = []

    async def run_trial(_, source, limit_s):
        sources.append(source)
        await asyncio.sleep(0)
        if "pq" not in source:
            return "", 0.001
        return None if limit_s == trial.SLOW_COMPILE_S else await asyncio.Future()

    monkeypatch.setattr(GrammarChecker, "_run_trial", run_trial)
    return sources


def checking(checker, grammars, tenant=""):
    return [asyncio.create_task(checker.check(one, "regex", tenant)) for one in grammars]


async def hang_up(clients):
    for client in clients:
        client.cancel()
    await asyncio.wait(clients)


async def test_trials_that_nobody_awaits_are_dropped_running_or_waiting(checker, processes):
    clients = checking(checker, map(slow, range(6)))
    await until(lambda: processes)
    await hang_up(clients)
    assert (await checker.check(QUICK, "regex")).compile_s > 0
    await until(lambda: None not in [process.returncode for process in processes])
    assert [process.returncode for process in processes] == [-9] * SHORT_TRIALS + [0]


async def test_a_shared_trial_goes_on_for_the_client_that_stays(checker, processes):
    leaves, stays = checking(checker, [QUICK, QUICK])
    await until(lambda: processes)
    await hang_up([leaves])
    assert (await stays).source == QUICK.source
    assert len(processes) == 1


async def test_a_grammar_that_outlasts_its_short_trial_gets_a_long_one(
    checker, processes, monkeypatch
):
    monkeypatch.setattr(trial, "SLOW_COMPILE_S", 0.001)
    checked = await checker.check(from_regex("[pq]?" * 2000, "regex"), "regex")
    assert checked.compile_s > 0.001
    assert len(processes) == 2


@pytest.mark.parametrize(("grammar", "tenant"), [(QUICK, ""), (from_regex("a" * 65_000, ""), "b")])
async def test_a_quick_grammar_passes_slow_ones(checker, tried, grammar, tenant):
    clients = checking(checker, map(slow, range(40)))
    await checking(checker, [grammar], tenant)[0]
    assert tried.index(grammar.source) <= SHORT_TRIALS + 1
    await until(lambda: len(tried) == 42)  # each one's short trial, and one long trial
    await checker.check(from_regex("b", ""), "regex")
    assert len(tried) == 43
    await hang_up(clients)


async def test_a_grammar_has_one_trial_however_often_it_comes(checker, tried):
    batch = [from_regex(f"a{n}", "regex") for n in range(MAX_GRAMMARS)] * 2

    async def client():
        for grammar in batch:
            await checker.check(grammar, "regex")

    await asyncio.gather(*(client() for _ in range(4)))
    assert len(tried) == MAX_GRAMMARS


async def test_a_trial_that_could_not_start_is_tried_again(checker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/no/such/python")
        with pytest.raises(FileNotFoundError):
            await checker.check(QUICK, "regex")
    await checker.check(QUICK, "regex")


async def test_a_tenant_shares_no_trial_and_no_verdict_with_another(checker, tried):
    await asyncio.gather(*checking(checker, [QUICK], "a"), *checking(checker, [QUICK], "b"))
    for tenant in "abc":
        await checker.check(QUICK, "regex", tenant)
    assert tried == [QUICK.source] * 3


@pytest.mark.parametrize(
    ("field", "kib", "expected_s"),
    [("tools", 1, 2), ("tools", 160, 5), ("tools", 1024, 8), ("json_schema", 160, 2)],
)
async def test_many_tools_get_more_time(checker, monkeypatch, field, kib, expected_s):
    async def use_all_of_it(_, source, limit_s):
        return None if limit_s == trial.SLOW_COMPILE_S else ("", limit_s)

    monkeypatch.setattr(GrammarChecker, "_run_trial", use_all_of_it)
    assert (await checker.check(Grammar("x" * (kib << 10)), field)).compile_s == expected_s


def test_too_many_symbols_are_told_without_a_backtrace():
    panic = "panic: assertion failed: grammar.symbols.len() < u16::MAX as usize - 10 <backtrace>"
    assert trial.brief(panic).startswith("it has over 65,000 symbols")
