"""Compiles a grammar once in a process of its own, to learn whether it is safe to compile.

llguidance counts its work, but not all of it: a long chain of rules overflows its stack, and some
grammars take it minutes. A thread survives neither. This file runs as a script, and imports
nothing of ours so that it starts quickly.
"""

import json
import re
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

# Both are of CPU time, so that a busy machine refuses nothing more.
MAX_COMPILE_S = 2
SLOW_COMPILE_S = 0.25
_MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # well under that of the worker's threads
# Room for the widest schema that `schema.MAX_CHOICES` admits. Each optional key costs about four
# Earley items in a row and fifty in a mask, and the defaults would end an answer at 499 keys.
_JSON_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000}
_NOISE = re.compile(r"(?m)^ *\d* \|.*|\^+$|<non-verbose/>|\bEnable '\w+' option.*")


class _Tokens:
    """A vocabulary in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special_ids: list[int]) -> None:
        self.tokens = [*tokens, b"<end>"]
        self.eos_token_id = len(tokens)
        self.special_token_ids = special_ids

    def __call__(self, text: bytes) -> list[int]:
        raise ValueError("This grammar needs forced tokens, which are not supported.")


def limits_of(source: str) -> dict[str, Any]:
    """Where the limits on each mask's work differ from llguidance's defaults."""
    has_schema = "%json" in source or "%lark" in source  # the two forms of `schema_expression`
    return {"verbose_errors": False, **(_JSON_LIMITS if has_schema else {})}


def brief(message: str) -> str:
    """One short line. llguidance quotes the grammar, and gives the reason before or after it."""
    if "symbols.len() < u16::MAX" in message:  # It says so by a panic, with a backtrace.
        return "it has over 65,000 symbols. Use fewer tools, arguments or rules."
    text = " ".join(_NOISE.sub("", message).split())
    text = text.replace("NoExtensionBias", "no text fits it")
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _print_verdict(source: str, size: int, special: dict[str, int], limit_s: float) -> None:
    """Special tokens keep their ids, and one token for each byte stands in for all the others."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

    tokens = [b""] * size + [bytes([byte]) for byte in range(255)]
    for text, token_id in special.items():
        tokens[token_id] = text.encode()
    vocabulary = LLTokenizer(TokenizerWrapper(_Tokens(tokens, [*special.values()])), slices=[])
    began_s = time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, limit_s)  # Its signal ends the process.
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(**limits_of(source)))
    matcher.compute_bitmask()
    signal.setitimer(signal.ITIMER_PROF, 0)
    # A warning means that a part of the grammar would go unenforced.
    problem = matcher.get_error() or "\n".join(matcher.get_grammar_warnings())
    print(json.dumps([brief(problem) or problem, time.thread_time() - began_s]))


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_DATA, _MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # it is lower already, or this system has no such limit
            resource.setrlimit(limit, (value, value))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_print_verdict, args=json.load(sys.stdin))
    thread.start()
    thread.join()
