"""Compiles grammars with llguidance, and says which tokens a constrained sequence may sample."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.request import Grammar
from ferrule.text import trial
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

REMEMBERED_TRIALS = 512  # more than one batch may hold, or it would try each again and again
_TRIALS = ThreadPoolExecutor(2, "trial")  # at once: they share the cores with the model
_NOISE = re.compile(r"(?m)^ *\d* \|.*|\^+$|<non-verbose/>|\bEnable '\w+' option.*")


class Matcher:
    """One sequence's place in its grammar. Use it from one thread at a time."""

    def __init__(self, matcher: "LLMatcher", compiler: "GrammarCompiler") -> None:
        self._matcher = matcher
        self._compiler = compiler
        self._ended = False

    def copy(self) -> "Matcher":
        """Another at the same place. Both use one lexer, and fail if it outgrows its limit."""
        other = Matcher(self._matcher.deep_copy(), self._compiler)
        other._ended = self._ended
        return other

    def advance(self, token_ids: Sequence[int]) -> None:
        """Take in sampled tokens. If one breaks the grammar, the next `mask` raises."""
        for token_id in token_ids:
            if token_id in self._compiler.end_ids and self._matcher.is_accepting():
                self._ended = True  # under ignore_eos, only more end tokens follow
            elif not self._ended:
                self._matcher.consume_token(token_id)

    def mask(self) -> NDArray[np.int32]:
        """The allowed tokens, one bit each, in an array that never changes. Releases the GIL."""
        matcher, compiler = self._matcher, self._compiler
        if self._ended:
            return compiler.end_mask
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"The grammar cannot go on: {_brief(matcher.get_error())}")
        mask = np.frombuffer(bits, np.int32, len(compiler.end_mask)) & compiler.text_mask
        if matcher.is_accepting():
            mask |= compiler.end_mask
        if not mask.any():
            raise GrammarError("The grammar cannot go on: it allows none of the model's tokens.")
        return mask


class GrammarCompiler:
    """Grammars for one model. It costs nothing until first used, and threads may share it."""

    def __init__(self, tokenizer: Tokenizer, config_size: int, end_ids: frozenset[int]) -> None:
        """`config_size` is the size of the model's vocabulary, and `end_ids` its end tokens."""
        self._tokenizer = tokenizer
        self._config_size = config_size
        self._special_ids = [i for i in tokenizer.special_ids | end_ids if i < config_size]
        self._trial = lru_cache(REMEMBERED_TRIALS)(self._start_trial)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self.end_ids = end_ids
        ids = np.arange(-(-config_size // 32) * 32)
        self.end_mask = _pack(np.isin(ids, list(end_ids)))
        self.text_mask = _pack(ids < min(config_size, tokenizer.size)) & ~self.end_mask

    def validate(self, grammar: Grammar, field: str) -> None:
        """For the front end: refuse a grammar that is wrong, too costly, or fits no text.

        Call it in a thread. It waits for another process, unless it saw the grammar lately.
        """
        with self._lock:  # Requests that bring one grammar together share its trial.
            verdict = self._trial(grammar.source)
        if verdict.exception():  # the system's failure, which says nothing of the grammar
            self._trial.cache_clear()
        if problem := verdict.result():
            raise BadRequest(problem, field)

    def matcher(self, grammar: Grammar) -> Matcher:
        """For the worker: the start of a grammar that passed `validate`. Call it in a thread."""
        with self._lock:
            if self._vocabulary is None:
                # The detokenizer's own bytes, so that grammar and client read the same text.
                tokens = [self._tokenizer.spell(i) for i in range(self._config_size)]
                self._vocabulary = trial.load_vocabulary(tokens, self._special_ids, fast_masks=True)
        matcher = trial.compile_grammar(self._vocabulary, grammar.source)
        if matcher.is_error():
            raise GrammarError(f"The grammar does not compile: {_brief(matcher.get_error())}")
        return Matcher(matcher, self)

    def _start_trial(self, source: str) -> Future[str]:
        return _TRIALS.submit(self._run_trial, source)

    def _run_trial(self, source: str) -> str:
        special = {self._tokenizer.token_text(i): i for i in self._special_ids}
        done = subprocess.run(
            [sys.executable, "-P", trial.__file__],
            input=json.dumps([source, self._config_size, special]).encode(),
            capture_output=True,
            start_new_session=True,  # Ctrl-C is for the server, which lets requests finish
            check=False,
        )
        if done.returncode < 0:
            return (
                "the grammar is too complex: it nests too deeply, or needs over "
                f"{trial.MAX_COMPILE_S} s or too much memory to compile. Simplify it."
            )
        if not done.stdout:
            raise RuntimeError(f"A grammar's trial failed: {done.stderr.decode(errors='replace')}")
        problem = json.loads(done.stdout)
        return problem and f"the grammar cannot be enforced: {_brief(problem)}"


def _pack(allowed: NDArray[np.bool_]) -> NDArray[np.int32]:
    return np.packbits(allowed, bitorder="little").view(np.int32)


def _brief(message: str) -> str:
    """One short line. llguidance quotes the grammar, and gives the reason before or after it."""
    text = " ".join(_NOISE.sub("", message).split())
    text = text.replace("NoExtensionBias", "no text fits it")
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
