"""Turns a growing sequence of tokens into text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from ferrule.text.tokenizer import Tokenizer


class Detokenizer:
    """Its pieces join to what `Tokenizer.decode` gives. It holds back three bytes at most."""

    __slots__ = ("_partial", "_skipped", "_strip_space", "_token_bytes")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
        keep: frozenset[int] = frozenset(),
    ) -> None:
        """The output continues `prompt`. Special tokens in `keep` are never skipped."""
        special = tokenizer.special_ids
        self._token_bytes = tokenizer.token_bytes
        self._skipped = (special - keep if keep else special) if skip_special_tokens else ()
        self._partial = b""  # the start of a character
        # After a prompt with any text in it, a leading space is a real one.
        self._strip_space = tokenizer.strips_first_space and special.issuperset(prompt)

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._skipped:
            return ""
        data = self._partial + self._token_bytes(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        """At the end: U+FFFD for a character that was left incomplete."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
