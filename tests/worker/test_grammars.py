"""The worker compiles a grammar once for each call, and keeps each sequence's place in it."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.protocol.messages import Abort, Finish, Start, Submit, Update
from ferrule.protocol.plan import Vocab
from ferrule.protocol.request import Grammar, Request
from ferrule.protocol.step import ScheduledSequence, Step
from ferrule.text import trial
from ferrule.text.grammar import from_regex
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.grammars import Grammars
from tests.support.sentencepiece import write_sentencepiece

GRAMMAR = from_regex("17|28", "regex")
ONE, TWO, SEVEN, EIGHT = (3 + ord(digit) for digit in "1278")  # the tokens for these bytes


@pytest.fixture
def worker(tmp_path, monkeypatch):
    size = Tokenizer(write_sentencepiece(tmp_path)).size
    start = Start(None, "", str(tmp_path), size, frozenset([2]))
    woken, compiled, compile_grammar = threading.Semaphore(0), [], trial.compile_grammar
    grammars = Grammars(start, SimpleNamespace(vocab=Vocab(size, size)), woken.release)
    monkeypatch.setattr(
        trial, "compile_grammar", lambda *args: compiled.append(args) or compile_grammar(*args)
    )

    def settle(events, wakes=1):
        passed = grammars.screen(events)
        assert all(woken.acquire(timeout=60) for _ in range(wakes))
        return passed + grammars.screen([])

    def allowed(sequence_id):
        mask = grammars.masks(Step([], [ScheduledSequence(0, sequence_id, 1, [], True)]))[0][0]
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    return SimpleNamespace(grammars=grammars, settle=settle, allowed=allowed, compiled=compiled)


def submit(sequence_id, grammar=GRAMMAR, output=(), call_id=0):
    request = Request([1], 9, grammar=grammar, call_id=call_id)
    return Submit(sequence_id, request, output=list(output))


def test_one_calls_sequences_compile_once_and_go_their_own_ways(worker):
    submits = [submit(0), submit(1), submit(2, output=[TWO])]
    assert worker.settle([*submits, submit(3), Abort(3)]) == [Abort(3), *submits]
    assert worker.allowed(0) == [ONE, TWO]
    worker.grammars.advance([Update(0, [ONE])])
    assert worker.settle([submit(4)], wakes=0) == [submit(4)]
    assert [*map(worker.allowed, (0, 1, 2, 4))] == [[SEVEN], [ONE, TWO], [EIGHT], [ONE, TWO]]
    assert len(worker.compiled) == 1
    worker.settle([submit(5, call_id=1)])
    assert len(worker.compiled) == 2


def test_a_grammar_is_freed_with_its_last_sequence(worker):
    worker.settle([submit(0), submit(1)])
    worker.grammars.advance([Update(0, finish=Finish("length"))])
    worker.settle([Abort(1)], wakes=0)
    assert not worker.grammars._compiled


def test_a_grammar_that_does_not_compile_ends_each_of_its_sequences(worker):
    broken = Grammar("start: missing")
    assert worker.settle([submit(0, broken), submit(1, broken)]) == []
    endings = worker.grammars.take_endings()
    assert [(end.sequence_id, end.finish.kind) for end in endings] == [(0, "error"), (1, "error")]
