"""Turns a growing sequence of tokens into text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Iterator, Sequence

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


class TextOffsets:
    """Where each token of an output starts in its text. A character's tokens share its place."""

    __slots__ = ("_detokenizer", "_length", "_token_text")

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, start: int = 0) -> None:
        self._token_text, self._detokenizer, self._length = tokenizer.token_text, detokenizer, start

    def push(self, token_id: int) -> int:
        piece, own = self._detokenizer.push(token_id), self._token_text(token_id)
        self._length += len(piece)
        # The piece may begin with U+FFFD for a character that earlier tokens left incomplete.
        return self._length - len(own if piece.endswith(own) else piece)


def offsets_in(text: str, tokenizer: Tokenizer, token_ids: Sequence[int]) -> Iterator[int]:
    """The same for a prompt, whose text may lack its special tokens and SentencePiece's spaces."""
    detokenizer, place = Detokenizer(tokenizer, skip_special_tokens=False), 0
    for token_id in token_ids:
        yield min(place, len(text))
        piece = detokenizer.push(token_id)
        if text.startswith(piece, place):
            place += len(piece)
        elif token_id not in tokenizer.special_ids:
            place += len(piece.removeprefix(" "))
