"""A call's compiled grammar and each sequence's place in it, with the work that they need.

A mask is computed in the step as long as the sequence's masks are quick. One that overruns there
is cancelled, which ruins its matcher, and a grammar thread builds another from the output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.messages import Submit
from ferrule.protocol.request import Grammar
from ferrule.text.trial import SLOW_COMPILE_S
from ferrule.utils.errors import GrammarError
from ferrule.worker.grammar_threads import Deadlines

if TYPE_CHECKING:
    from ferrule.text.matcher import Matcher

Mask = NDArray[np.int32]

# The longest that a mask may take: in a step, on the quick thread, and on the slow one.
STEP_LIMIT_S, QUICK_LIMIT_S, MAX_MASK_S = 0.025, 0.25, 10
# The rest are of CPU time.
SLOW_MASK_S = 0.05  # after such a mask, the next is for the slow thread
LEAST_ALLOWANCE_S = 0.0005  # what any mask may cost the steps; the rest adds to a sequence's debt
STEP_DEBT_S = 0.02  # with more, its masks leave the steps until quick ones have paid it all
MOST_DEBT_S = 0.1


class GrammarJob(ABC):
    """Between its submission and its result, only a grammar thread touches it, but to drop it."""

    def __init__(self, deadlines: Deadlines, cost_s: float, slow: bool) -> None:
        self.deadlines = deadlines
        self.cost_s = cost_s  # expected of its next run
        self.slow = slow
        self.dropped = False
        self.mask: Mask | None = None  # None until the job is done

    @abstractmethod
    def run(self) -> None:
        """Do the job, or a part of it. Raises FerruleError."""

    def _limit_s(self) -> float:
        return MAX_MASK_S if self.slow else QUICK_LIMIT_S

    def _work(
        self, matcher: "Matcher", tokens: Sequence[int], limit_s: float, masks: bool = True
    ) -> Mask | None:
        """Take in the tokens, and then compute the mask. None if the matcher was cancelled."""
        mask = None
        self.deadlines.watch(matcher, limit_s, lambda: self.dropped)
        try:
            matcher.advance(tokens)
            mask = matcher.mask() if masks else None
        except GrammarError:
            if not matcher.cancelled:
                raise
        finally:
            self.deadlines.forget(matcher)
        return None if matcher.cancelled else mask

    def _overran(self) -> None:
        if self.slow:
            problem = f"it takes over {MAX_MASK_S} s to find the tokens that may come next"
            raise GrammarError(f"The grammar is too complex: {problem}. Simplify it.")
        self.slow = True


class Compilation(GrammarJob):
    """The start of a grammar and its first mask, which one call's sequences share."""

    matcher: "Matcher"

    def __init__(
        self, deadlines: Deadlines, grammar: Grammar, compile_: Callable[[Grammar], "Matcher"]
    ) -> None:
        super().__init__(deadlines, grammar.compile_s, grammar.compile_s > SLOW_COMPILE_S)
        self._grammar, self._compile = grammar, compile_
        self.sequences: dict[int, SequenceGrammar] = {}
        self.ready = False  # its result has been taken

    def run(self) -> None:
        matcher = self._compile(self._grammar)
        self.mask = self._work(matcher, (), self._limit_s())
        if self.mask is None:
            self._overran()
        else:
            self.matcher = matcher


class SequenceGrammar(GrammarJob):
    """The GrammarState of one sequence. `mask` is the one that follows its `output`."""

    def __init__(self, compilation: Compilation, submit: Submit) -> None:
        super().__init__(compilation.deadlines, 0, slow=False)
        self.compilation, self.submit = compilation, submit
        self.output = list(submit.output)
        self.held = True  # the scheduler has not had its Submit
        self.awaits_mask = False  # as the scheduler has been told
        self.in_steps = True  # its masks are computed there, and not on a grammar thread
        self.allowance_s = LEAST_ALLOWANCE_S
        self.debt_s = 0.0
        # It copies the compiled grammar only once it has a token, so a long queue holds no copies.
        self._matcher: Matcher | None = None
        self._consumed = 0  # tokens that the matcher has had

    def mask_in_step(self, accepted: Sequence[int] = ()) -> Mask | None:
        """The mask after its output and these tokens, or None if late. Raises GrammarError."""
        if self._matcher is None and not self.in_steps:
            return None
        new = self.output[self._consumed :]
        new += accepted[max(0, self._consumed - len(self.output)) :]
        mask = self._advance(new, STEP_LIMIT_S)
        self.in_steps &= mask is not None and self.debt_s <= STEP_DEBT_S
        return mask

    def mask_after(self, accepted: Sequence[int]) -> Mask | None:
        try:
            return self.mask_in_step(accepted) if self.in_steps else None
        except GrammarError:  # The next step meets it again, and ends the sequence.
            return None

    def run(self) -> None:
        """A long output is taken in over several runs, so that other jobs get their turns."""
        until_s = thread_time() + SLOW_MASK_S
        while self.mask is None and thread_time() < until_s:
            new = self.output[self._consumed : self._consumed + 1]
            last = self._consumed + 1 >= len(self.output)
            self.mask = self._advance(new, self._limit_s(), masks=last)
            if self._matcher is None:
                self._overran()
                return
        self.slow = self.cost_s > SLOW_MASK_S or (self.slow and self.debt_s > 0)
        self.in_steps = self.mask is not None and not self.debt_s

    def _advance(self, tokens: list[int], limit_s: float, masks: bool = True) -> Mask | None:
        began_s = thread_time()
        matcher = self._matcher = self._matcher or self.compilation.matcher.copy()
        self._consumed += len(tokens)
        mask = self._work(matcher, tokens, limit_s, masks)
        if matcher.cancelled:
            self._matcher, self._consumed = None, 0
        self.cost_s = thread_time() - began_s
        self.debt_s = min(max(0, self.debt_s + self.cost_s - self.allowance_s), MOST_DEBT_S)
        return mask
