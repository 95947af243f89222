"""Keeps users' text apart from the control tokens that a chat template writes.

A template joins both into one string. So before it runs, a marker goes into each place where a
user's text could become a control token, and afterwards a token that holds a marker is plain text.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import tokenizers

Pieces = list[str]
"""A prompt as `re.split` gives it: plain text at the even places, and control tokens between."""

# Markup that a template may look for in a message, such as </think>.
_TAG = re.compile(r"<[^<>\s'\"]+>|\[[^][\s'\"]+\]")


def new_marker() -> str:
    """Digits, which no filter of a template changes, and too many for a client to guess."""
    return str(secrets.randbelow(9 * 10**29) + 10**29)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list) else value


class ControlTokens:
    """The special tokens, and the other added tokens that a template spells.

    DeepSeek's turn markers and Qwen's <tool_response> are of the second kind.
    """

    def __init__(self, backend: Any, special_ids: frozenset[int], template_source: str) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip()  # Gemma's newlines are added tokens
            and (token_id in special_ids or token.content in template_source)
        }
        self._spellings = {token_id: token for token, token_id in self.ids.items()}
        self._token = re.compile(f"({_trie(self.ids)})")
        tags = [tag for tag in _TAG.findall(template_source) if not self._token.search(tag)]
        firsts = _trie(token.strip()[0] for token in self.ids)
        self._start = re.compile(f"(?!{_trie(tags)})(?:{firsts})")
        self._stems = {stem for token in self.ids for stem in (token[1:], token[1:-1]) if stem}
        self._encoder: _PieceEncoder | None = None

    def mark(self, text: str, marker: str, keep: frozenset[str], parts: bool) -> str:
        """Puts the marker after the first character of each control token not in `keep`.

        With `parts`, also wherever a template could complete one, by joining or by deleting.
        """
        if parts and text.strip() in self._stems:
            first = len(text) - len(text.lstrip()) + 1
            return text[:first] + marker + text[first:]
        pieces = self._token.split(text)
        for place, piece in enumerate(pieces):
            if place % 2 and piece not in keep:
                pieces[place] = piece[0] + marker + piece[1:]
            elif parts and not place % 2:
                pieces[place] = self._start.sub(rf"\g<0>{marker}", piece)
        return "".join(pieces)

    def split(self, marked: str, marker: str) -> Pieces:
        """Finds the control tokens that hold no marker, and takes the markers out."""
        runs = marked.split(marker)
        text, marks = "".join(runs), list(accumulate(map(len, runs[:-1])))
        pieces: Pieces = []
        done = 0
        for token in self._token.finditer(text):
            following = bisect_left(marks, token.start() + 1)
            if following == len(marks) or marks[following] > token.end():
                pieces += [text[done : token.start()], token[0]]
                done = token.end()
        return [*pieces, text[done:]]

    def encode(self, pieces: Pieces) -> list[int]:
        """The ids that the joined text has, but with no control token in its plain pieces."""
        if not any(map(self._token.search, pieces[::2])):
            (encoding,) = self._backend.encode_batch_fast(["".join(pieces)], False, False)
            ids: list[int] = encoding.ids
            # A normalizer can make a control token out of look-alike characters.
            found = (self._spellings[i] for i in ids if i in self._spellings)
            written = iter(pieces[1::2])
            if all(token in written for token in found):
                return ids
        self._encoder = self._encoder or _PieceEncoder(self._backend, self._added, self._spellings)
        return self._encoder.encode(pieces)


class _PieceEncoder:
    """The tokenizer with a secret spelling for each control token. It shares the vocabulary.

    Encoding piece by piece would give other ids: SentencePiece puts a space before a text's start,
    and an added token may take the spaces beside it.
    """

    def __init__(self, backend: Any, added: dict[int, Any], control: dict[int, str]) -> None:
        self._control = control
        self._secret = {token: f"<{new_marker()}>" for token in control.values()}
        self._tokenizer = own = tokenizers.Tokenizer(backend.model)
        own.normalizer, own.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = added | {
            token_id: tokenizers.AddedToken(
                self._secret[token],
                lstrip=added[token_id].lstrip,
                rstrip=added[token_id].rstrip,
                normalized=False,
            )
            for token_id, token in control.items()
        }
        own.add_tokens(list(tokens.values()))
        self._real_id = {own.token_to_id(token.content): i for i, token in tokens.items()}

    def encode(self, pieces: Pieces) -> list[int]:
        text = "".join(self._secret[p] if place % 2 else p for place, p in enumerate(pieces))
        (encoding,) = self._tokenizer.encode_batch([text], False, False)
        ids: list[int] = []
        for token_id, token in zip(encoding.ids, encoding.tokens, strict=True):
            if token_id in self._real_id:
                ids.append(self._real_id[token_id])
            elif self._control.get(token_id) == token:  # A Unigram model has it as a piece.
                ids += [part.id for char in token for part in self._tokenizer.model.tokenize(char)]
            else:
                ids.append(token_id)
        return ids


def _trie(strings: Iterable[str]) -> str:
    """A regex for the longest of the strings, whose cost does not grow with their number."""
    rests: dict[str, list[str]] = {}
    optional = False
    for string in set(strings):
        optional |= not string
        if string:
            rests.setdefault(string[0], []).append(string[1:])
    branches = [
        re.escape(first) + (re.escape(rest[0]) if len(rest) == 1 else _trie(rest))
        for first, rest in rests.items()
    ]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' * optional}"
