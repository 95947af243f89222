"""The worker's grammar state: a matcher for each constrained sequence, and its masks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ferrule.protocol.executor import GrammarState, GrammarStates, Masks
from ferrule.protocol.messages import Abort, Event, Finish, Start, Submit, Update
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Grammar
from ferrule.protocol.step import Step
from ferrule.utils.errors import FerruleError, GrammarError
from ferrule.weights.identity import check_tokenizer

if TYPE_CHECKING:
    from ferrule.text.matcher import GrammarCompiler, Matcher

COMPILE_THREADS = 2  # so that one slow grammar does not hold up the others
CallGrammar = tuple[int, Grammar]  # with the call_id: only one call's sequences share a compilation


class Grammars:
    def __init__(self, start: Start, plan: Plan, wake: Callable[[], None]) -> None:
        """`wake` is called, from another thread, when `screen` has something new to give."""
        self._start = start
        self._plan = plan
        self._wake = wake
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        # Sequences with an equal grammar compile it once. Each takes a copy only when it first
        # samples, so a long queue holds no copies.
        self._compiling: dict[CallGrammar, tuple[Future[Matcher], dict[int, Submit]]] = {}
        self._compiled: WeakValueDictionary[CallGrammar, Matcher] = WeakValueDictionary()
        self._starts: dict[int, tuple[Matcher, list[int]]] = {}  # with the output before a replay
        self._matchers: dict[int, Matcher] = {}
        self._endings: list[Update] = []

    def screen(self, events: list[Event]) -> list[Event]:
        """The events for the scheduler. A Submit is held back until its grammar is compiled."""
        if not events and not self._compiling:
            return events
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Submit) and event.request.grammar:
                grammar = event.request.call_id, event.request.grammar
                if not (start := self._compiled.get(grammar)):
                    self._hold(event, grammar)
                    continue
                self._starts[event.sequence_id] = start, event.output
            elif isinstance(event, Abort):
                self._forget(event.sequence_id)
                for _, held in self._compiling.values():
                    held.pop(event.sequence_id, None)
            passed.append(event)
        for grammar, (future, held) in list(self._compiling.items()):
            if not held and future.cancel():
                del self._compiling[grammar]
            elif future.done():
                passed += self._release(grammar)
        return passed

    def advance(self, updates: list[Update]) -> None:
        for update in updates if self._starts else ():
            if update.finish:
                self._forget(update.sequence_id)
            elif matcher := self._matchers.get(update.sequence_id):
                matcher.advance(update.tokens)

    def masks(self, step: Step) -> tuple[Masks, GrammarStates]:
        """Call once every earlier step's tokens have gone through `advance`."""
        masks: Masks = {}
        matchers: dict[int, GrammarState] = {}
        if not self._starts:
            return masks, matchers
        for index, seq in enumerate(step.scheduled):
            if seq.sample and seq.sequence_id in self._starts:
                try:
                    matcher = self._matcher(seq.sequence_id)
                    masks[index], matchers[index] = matcher.mask(), matcher
                except FerruleError as error:
                    self._fail(seq.sequence_id, error)
        return masks, matchers

    def take_endings(self) -> list[Update]:
        """The sequences whose grammar has failed. Abort them before the next commit."""
        endings, self._endings = self._endings, []
        return endings

    def _hold(self, submit: Submit, grammar: CallGrammar) -> None:
        if grammar not in self._compiling:
            future = self._threads.submit(self._compile, grammar[1])
            future.add_done_callback(lambda _: self._wake())
            self._compiling[grammar] = future, {}
        self._compiling[grammar][1][submit.sequence_id] = submit

    def _release(self, grammar: CallGrammar) -> list[Submit]:
        future, held = self._compiling.pop(grammar)
        try:
            start = self._compiled[grammar] = future.result()
        except FerruleError as error:
            for sequence_id in held:
                self._fail(sequence_id, error)
            return []
        self._starts |= {submit.sequence_id: (start, submit.output) for submit in held.values()}
        return list(held.values())

    def _matcher(self, sequence_id: int) -> "Matcher":
        if sequence_id not in self._matchers:
            start, output = self._starts[sequence_id]
            self._matchers[sequence_id] = start.copy()
            self._matchers[sequence_id].advance(output)
        return self._matchers[sequence_id]

    def _forget(self, sequence_id: int) -> None:
        self._starts.pop(sequence_id, None)
        self._matchers.pop(sequence_id, None)

    def _fail(self, sequence_id: int, error: FerruleError) -> None:
        self._forget(sequence_id)
        finish = Finish("error", message=str(error), bad_request=isinstance(error, GrammarError))
        self._endings.append(Update(sequence_id, finish=finish))

    def _compile(self, grammar: Grammar) -> "Matcher":
        from ferrule.text.matcher import GrammarCompiler
        from ferrule.text.tokenizer import Tokenizer

        start = self._start
        if not start.tokenizer_folder:
            raise GrammarError("A grammar needs a tokenizer, and --skip-tokenizer-init is set.")
        with self._lock:
            if not self._compiler:
                tokenizer = Tokenizer(Path(start.tokenizer_folder))
                check_tokenizer(Path(start.tokenizer_folder), start.tokenizer_digest)
                size = self._plan.vocab.config_size
                self._compiler = GrammarCompiler(tokenizer, size, start.end_tokens)
        return self._compiler.matcher(grammar)
