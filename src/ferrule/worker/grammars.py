"""The worker's grammar state: a matcher for each constrained sequence, and its masks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.backends.executor import Masks
from ferrule.core.errors import FerruleError
from ferrule.core.messages import Abort, Event, Finish, Start, Submit, Update
from ferrule.core.plan import Plan
from ferrule.core.step import Step

if TYPE_CHECKING:
    from ferrule.text.matcher import GrammarCompiler, Matcher

COMPILE_THREADS = 2  # so that one slow grammar does not hold up the others


class Grammars:
    def __init__(self, start: Start, plan: Plan, wake: Callable[[], None]) -> None:
        """`wake` is called, from another thread, when `screen` has something new to give."""
        self._start = start
        self._plan = plan
        self._wake = wake
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._compiling: dict[int, tuple[Submit, Future[Matcher]]] = {}
        self._matchers: dict[int, Matcher] = {}
        self._endings: list[Update] = []

    def screen(self, events: list[Event]) -> list[Event]:
        """The events for the scheduler. A Submit is held back until its grammar is compiled."""
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Submit) and event.request.grammar:
                future = self._threads.submit(self._compile, event)
                future.add_done_callback(lambda _: self._wake())
                self._compiling[event.sequence_id] = event, future
                continue
            if isinstance(event, Abort):
                self._matchers.pop(event.sequence_id, None)
                if held := self._compiling.pop(event.sequence_id, None):
                    held[1].cancel()
            passed.append(event)
        for submit, future in [held for held in self._compiling.values() if held[1].done()]:
            del self._compiling[submit.sequence_id]
            try:
                self._matchers[submit.sequence_id] = future.result()
                passed.append(submit)
            except FerruleError as error:
                self._fail(submit.sequence_id, error)
        return passed

    def advance(self, updates: list[Update]) -> None:
        for update in updates if self._matchers else ():
            if update.finish:
                self._matchers.pop(update.sequence_id, None)
            elif matcher := self._matchers.get(update.sequence_id):
                matcher.advance(update.tokens)

    def masks(self, step: Step) -> Masks:
        """Call once every earlier step's tokens have gone through `advance`."""
        masks: Masks = {}
        for index, run in enumerate(step.runs if self._matchers else ()):
            if run.sample and (matcher := self._matchers.get(run.sequence_id)):
                try:
                    masks[index] = matcher.mask()
                except FerruleError as error:
                    del self._matchers[run.sequence_id]
                    self._fail(run.sequence_id, error)
        return masks

    def take_endings(self) -> list[Update]:
        """The sequences whose grammar has failed. Abort them before the next commit."""
        endings, self._endings = self._endings, []
        return endings

    def _fail(self, sequence_id: int, error: FerruleError) -> None:
        self._endings.append(Update(sequence_id, finish=Finish("error", message=str(error))))

    def _compile(self, submit: Submit) -> "Matcher":
        from ferrule.text.matcher import GrammarCompiler, GrammarError
        from ferrule.text.tokenizer import Tokenizer

        start = self._start
        if not start.tokenizer_folder:
            raise GrammarError("A grammar needs a tokenizer, and --skip-tokenizer-init is set.")
        with self._lock:
            if not self._compiler:
                tokenizer = Tokenizer(Path(start.tokenizer_folder))
                size = self._plan.vocab.config_size
                self._compiler = GrammarCompiler(tokenizer, size, start.end_tokens)
        assert submit.request.grammar
        matcher = self._compiler.matcher(submit.request.grammar)
        matcher.advance(submit.output)
        return matcher
