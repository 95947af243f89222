"""Compiles a grammar once in a process of its own, to learn whether it is safe to compile.

llguidance counts its work, but not all of it: a long chain of rules overflows its stack, and some
grammars take it minutes. A thread survives neither. This file runs as a script, and imports
nothing of ours so that it starts quickly.
"""

import json
import resource
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_S = 2
"""Of CPU time, so that a busy machine refuses nothing more."""
_MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # well under that of the worker's threads
# Room for the widest schema that `schema.MAX_CHOICES` admits. Each optional key costs about four
# Earley items in a row and fifty in a mask, and the defaults would end an answer at 499 keys.
_JSON_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000}


class _Tokens:
    """A vocabulary in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special_ids: list[int]) -> None:
        # Its end token is one past the model's vocabulary; a Matcher puts in the real ones.
        self.tokens = [*tokens, b"<end>"]
        self.eos_token_id = len(tokens)
        self.special_token_ids = special_ids

    def __call__(self, text: bytes) -> list[int]:
        raise ValueError("This grammar needs forced tokens, which are not supported.")


def load_vocabulary(tokens: list[bytes], special_ids: list[int], fast_masks: bool) -> "LLTokenizer":
    """No text in a grammar matches a token in `special_ids`."""
    from llguidance import LLTokenizer, TokenizerWrapper

    wrapper = TokenizerWrapper(_Tokens(tokens, special_ids))
    return LLTokenizer(wrapper, slices=None if fast_masks else [])


def compile_grammar(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    """Releases the GIL. The work for each mask is limited, by llguidance's defaults or by ours."""
    from llguidance import LLMatcher, LLParserLimits

    has_schema = "%json" in source or "%lark" in source  # the two forms of `schema_expression`
    limits = LLParserLimits(verbose_errors=False, **(_JSON_LIMITS if has_schema else {}))
    return LLMatcher(vocabulary, source, log_level=0, limits=limits)


def _print_problem(source: str, size: int, special: dict[str, int]) -> None:
    """Special tokens keep their ids, and one token for each byte stands in for all the others."""
    tokens = [b""] * size + [bytes([byte]) for byte in range(255)]
    for text, token_id in special.items():
        tokens[token_id] = text.encode()
    matcher = compile_grammar(load_vocabulary(tokens, [*special.values()], False), source)
    matcher.compute_bitmask()
    # A warning means that a part of the grammar would go unenforced.
    print(json.dumps(matcher.get_error() or "\n".join(matcher.get_grammar_warnings())))


if __name__ == "__main__":
    for limit, value in (
        (resource.RLIMIT_CPU, MAX_COMPILE_S),
        (resource.RLIMIT_DATA, _MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # it is lower already, or this system has no such limit
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_print_problem, args=json.load(sys.stdin))
    thread.start()
    thread.join()
