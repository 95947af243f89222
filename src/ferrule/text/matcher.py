"""Compiles grammars with llguidance, and says which tokens a constrained sequence may sample."""

import json
import weakref
from collections.abc import Sequence
from ctypes import byref, create_string_buffer

import numpy as np
from numpy.typing import NDArray

from ferrule.protocol.request import Grammar
from ferrule.text import llg, trial
from ferrule.text.spellings import Spellings
from ferrule.utils.errors import FerruleError, GrammarError


class Matcher:
    """One sequence's place in its grammar. It never holds the GIL while it works.

    Use it from one thread at a time. Any thread may `cancel` it, or `copy` one that is not in use.
    """

    def __init__(self, pointer: int, compiler: "GrammarCompiler") -> None:
        self._pointer = pointer
        self._compiler = compiler
        self._ended = False
        self._cancellation = llg.api.llg_matcher_get_cancellation_handle(pointer)
        self.cancelled = False
        weakref.finalize(
            self, llg.api.llg_free_cancellation_handle, self._cancellation
        ).atexit = False
        weakref.finalize(self, llg.api.llg_free_matcher, pointer).atexit = False

    def copy(self) -> "Matcher":
        """Another at the same place, with a lexer of its own."""
        other = Matcher(llg.api.llg_clone_matcher(self._pointer), self._compiler)
        other._ended = self._ended
        return other

    def cancel(self) -> None:
        """Stop its work soon, and for good: from then on `mask` raises."""
        self.cancelled = True
        llg.api.llg_cancel(self._cancellation)

    def advance(self, token_ids: Sequence[int]) -> None:
        """Take in sampled tokens. If one breaks the grammar, the next `mask` raises."""
        pointer = self._pointer
        for token_id in token_ids:
            if token_id in self._compiler.end_ids and llg.api.llg_matcher_is_accepting(pointer):
                self._ended = True  # under ignore_eos, only more end tokens follow
            elif not self._ended:
                llg.api.llg_matcher_consume_token(pointer, token_id)

    def mask(self) -> NDArray[np.int32]:
        """The allowed tokens, one bit each, in an array that never changes."""
        pointer, compiler = self._pointer, self._compiler
        if self._ended:
            return compiler.end_mask
        bits = compiler.mask_buffer()
        if llg.api.llg_matcher_compute_mask_into(pointer, bits, len(bits)):
            raise GrammarError(f"The grammar cannot go on: {self.error}")
        mask = (
            np.frombuffer(memoryview(bits), np.int32, len(compiler.end_mask)) & compiler.text_mask
        )
        byte, bit = divmod(compiler.own_end_id, 8)
        if ord(bits[byte]) >> bit & 1 and llg.api.llg_matcher_is_accepting(pointer):
            mask |= compiler.end_mask
        if not mask.any():
            raise GrammarError("The grammar cannot go on: it allows none of the model's tokens.")
        return mask

    @property
    def error(self) -> str:
        return trial.brief((llg.api.llg_matcher_get_error(self._pointer) or b"").decode())


class GrammarCompiler:
    """Grammars for one model. Threads may share it."""

    def __init__(self, spellings: Spellings, end_ids: frozenset[int]) -> None:
        size, error = spellings.config_size, create_string_buffer(1024)
        init = llg.TokenizerInit(size + 1, size, spellings.lengths, spellings.joined)
        init.use_approximate_greedy_tokenize_fn = True  # It then forces no token of its own choice.
        self._vocabulary = llg.api.llg_new_tokenizer(byref(init), error, len(error))
        if not self._vocabulary:
            raise FerruleError(f"llguidance cannot use this tokenizer: {error.value.decode()}")
        weakref.finalize(self, llg.api.llg_free_tokenizer, self._vocabulary).atexit = False
        self.mask_buffer = type(create_string_buffer(4 * (size // 32 + 1)))
        self.end_ids, self.own_end_id = end_ids, size
        ids = np.arange(-(-size // 32) * 32)
        self.end_mask = _pack(np.isin(ids, list(end_ids)))
        self.text_mask = _pack(ids < min(size, spellings.tokenizer_size)) & ~self.end_mask

    def matcher(self, grammar: Grammar) -> Matcher:
        """The start of a grammar that has passed its trial. Nothing can stop this call."""
        source = grammar.source
        init = llg.constraint_init(self._vocabulary, trial.limits_of(source))
        if not source.lstrip().startswith("{"):  # In JSON, a NUL does not end the C string.
            source = json.dumps({"grammars": [{"lark_grammar": source}]})
        pointer = llg.api.llg_new_matcher(byref(init), b"llguidance", source.encode())
        matcher = Matcher(pointer, self)
        if error := matcher.error:
            raise GrammarError(f"The grammar does not compile: {error}")
        return matcher


def _pack(allowed: NDArray[np.bool_]) -> NDArray[np.int32]:
    return np.packbits(allowed, bitorder="little").view(np.int32)
