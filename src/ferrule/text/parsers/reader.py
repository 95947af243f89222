"""Lets a parser read a stream as if all of it were there.

Each read is a generator that yields until more text could no longer change its answer. So a
parser that is built from these reads cannot tell how the text was cut.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator
from typing import TypeVar

from ferrule.text.parsers.syntax import words
from ferrule.text.stop import Markers

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
# No JSON has < or ` outside a string. They begin the markup after a call that was left open.
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')


class Reader:
    """Goes back only over what it holds, and never looks further ahead than one marker."""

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

    def mark(self) -> int:
        """A place for `rewind`. All that is read from here on must be held."""
        return len(self._held)

    def rewind(self, mark: int) -> int:
        """Make what was held since the mark unread again, and give its length."""
        text = "".join(self._held[mark:])
        del self._held[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        return len(text)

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
        """Hold the words of `markup`, with any whitespace before each, if all of them are next."""
        mark = self.mark()
        for word in words(markup):
            yield from self.space()
            if not (yield from self.sees(word)):
                self.rewind(mark)
                return False
            self.take(len(word), self.hold)
        return True

    def longest(self, choices: list[str]) -> Read[str]:
        """Hold the longest of these sorted strings that is next, and return it, or else ""."""
        mark, seen, best = self.mark(), "", ""
        while char := (yield from self.peek()):
            place = bisect_left(choices, seen := seen + char)
            if place == len(choices) or not choices[place].startswith(seen):
                break
            self.take(1, self.hold)
            best = seen if choices[place] == seen else best
        self.rewind(mark)
        self.take(len(best), self.hold)
        return best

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

    def literal(self, quote: str, sink: Sink) -> Read[bool]:
        """Pass on a string or a bracketed value of Python, or one whose strings have `quote`."""
        depth = 0
        while char := (yield from self.peek()):
            if quote and (yield from self.sees(quote)):
                self.take(len(quote), sink)
                if not (yield from self.until(Markers([quote]), sink)):
                    return False
                self.take(len(quote), sink)
            else:
                self.take(1, sink)
                depth += (char in "[{") - (char in "]}")
                if char in "\"'" and not (yield from self._rest_of_string(sink, char)):
                    return False
            if depth == 0:
                return True
        return False

    def _rest_of_string(self, sink: Sink, quote: str = '"') -> Read[bool]:
        while True:
            yield from self.run(_IN_STRING[quote], sink)
            if not (char := (yield from self.peek())):
                return False
            self.take(1, sink)
            if char == quote:
                return True
            if (yield from self.peek()):  # the escaped character
                self.take(1, sink)
