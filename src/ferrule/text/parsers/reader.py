"""Lets a parser read a stream as if all of it were there.

Each read is a generator that yields until more text could no longer change its answer. So a
parser that is built from these reads cannot tell how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ferrule.text.stop import Markers

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
# No JSON has < or ` outside a string. They begin the markup after a call that was left open.
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')


class Reader:
    """Never goes back, and never looks further ahead than one marker: its time is linear."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._held: list[str] = []
        self.hold: Sink = self._held.append
        """Keeps text that is markup if what follows is well formed, and content if not."""

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def release(self) -> str:
        """Take out all that is held."""
        text = "".join(self._held)
        self._held.clear()
        return text

    def take(self, count: int, sink: Sink) -> None:
        """Pass on characters that a look ahead has seen."""
        sink(self._text[self._at : self._at + count])
        self._at += count

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, word: str) -> Read[bool]:
        """Whether `word` is next."""
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self.ended or not word.startswith(ahead):
                return False
            yield
        return True

    def accept(self, markup: str) -> Read[bool]:
        """Hold the words of `markup`, with any whitespace before each, as far as they are there."""
        for word in markup.split():
            yield from self.space()
            if not (yield from self.sees(word)):
                return False
            self.take(len(word), self.hold)
        return True

    def space(self) -> Read[None]:
        return self.run(_SPACE, self.hold)

    def run(self, chars: re.Pattern[str], sink: Sink) -> Read[None]:
        """Pass on the longest run of `chars`, a pattern of the form [...]*."""
        while True:
            if found := chars.match(self._text, self._at):
                self.take(found.end() - self._at, sink)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def until(self, markers: Markers, sink: Sink) -> Read[str | None]:
        """Pass on the text before the next marker, and name that marker. None at the end."""
        while True:
            place, marker = markers.find(self._text, self._at)
            self.take((len(self._text) if self.ended and not marker else place) - self._at, sink)
            if marker or self.ended:
                return marker
            yield

    def json_value(self, sink: Sink) -> Read[bool]:
        """Pass on one JSON value, and say if it closed. Only quotes and brackets are checked."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.run(_SCALAR, sink)
            return True
        depth = 0
        while (char := (yield from self.peek())) not in ("", "<", "`"):
            self.take(1, sink)
            if char != '"':
                depth += 1 if char in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                return False
            if depth == 0:
                return True
            yield from self.run(_BETWEEN_STRINGS, sink)
        return False

    def _rest_of_string(self, sink: Sink) -> Read[bool]:
        while True:
            yield from self.run(_IN_STRING, sink)
            if not (char := (yield from self.peek())):
                return False
            self.take(1, sink)
            if char == '"':
                return True
            if (yield from self.peek()):  # the escaped character
                self.take(1, sink)
