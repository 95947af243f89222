"""Finds strings in text that arrives in pieces, with the same result however it is cut."""

import re
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from ferrule.utils.errors import BadRequest

# Patterns are searched for on the event loop, after each token. RE2 takes time in proportion to
# the size of its program and the length of the text, so both have a limit.
MAX_REGEX_INSTRUCTIONS = 2048
REGEX_WINDOW = 256  # characters before the newest token
REGEX_BYTES = 128 << 10  # of one pattern, with the states that RE2 keeps for it


def compile_stop_regex(patterns: Iterable[str], field: str) -> tuple[Any, ...]:
    import re2

    options = re2.Options()
    options.max_mem, options.never_capture, options.log_errors = REGEX_BYTES, True, False
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re2.compile(pattern, options))
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            message = f"RE2, which has no lookaround or backreference, refuses it: {reason:.200}."
            raise BadRequest(message, field) from None
    if sum(regex.programsize for regex in compiled) > MAX_REGEX_INSTRUCTIONS:
        message = f"The patterns come to more than {MAX_REGEX_INSTRUCTIONS} instructions of RE2."
        raise BadRequest(f"{message} Repeat less, or use + and *.", field)
    return tuple(compiled)


class Markers:
    """A set of strings to look for. The one that ends first wins; of two such, the longer."""

    __slots__ = ("_first_char", "_strings")

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(filter(None, strings), key=len, reverse=True)
        first = sorted({string[0] for string in self._strings})
        self._first_char = re.compile("|".join(map(re.escape, first)) or "(?!)")

    def find(self, text: str, start: int = 0, searched: int = 0) -> tuple[int, str | None]:
        """The place of the winning marker in text[start:], and that marker.

        With no winner: None, and the place from which more text could still make one.
        `searched` says that no marker ends within so many characters of the text's start.
        """
        if not (found := self._first_char.search(text, start)):
            return len(text), None
        start, limit = found.start(), len(text)
        place, winner = 0, None
        for marker in self._strings:
            at = text.find(marker, max(start, searched - len(marker) + 1), limit)
            if at >= 0:  # Only a marker that ends sooner can beat this one.
                place, winner, limit = at, marker, at + len(marker) - 1
        if winner:
            return place, winner
        for found in self._first_char.finditer(text, max(start, limit - len(self._strings[0]))):
            tail = text[found.start() :]
            if any(marker.startswith(tail) for marker in self._strings):
                return found.start(), None
        return limit, None


class StopPatterns:
    """Ends a text after the match of a regex, or after a line once a time has passed."""

    __slots__ = ("_began_s", "_patterns", "_start", "_tail", "_time_limit_s")

    def __init__(self, patterns: Sequence[Any], time_limit_s: float = 0) -> None:
        self._patterns, self._time_limit_s = patterns, time_limit_s
        self._began_s: float | None = None
        self._tail = ""
        self._start = 0  # 1 once the tail is cut: its first character then only serves ^ and \b

    def cut(self, text: str, too_soon: bool) -> tuple[str, str | None]:
        """The part of the next piece that stays, and the pattern that ends it, if one does."""
        whole = self._tail + text
        matches = ((regex.search(whole, self._start), regex.pattern) for regex in self._patterns)
        ends = [(max(match.end() - len(self._tail), 0), name) for match, name in matches if match]
        self._began_s = self._began_s or monotonic()
        if "\n" in text and 0 < self._time_limit_s < monotonic() - self._began_s:
            ends.append((text.index("\n") + 1, "\n"))
        if ends and not too_soon:
            end, pattern = min(ends)
            return text[:end], pattern
        kept = 1 if ends else REGEX_WINDOW + 1  # A match that came too soon is forgotten.
        self._tail = whole[-kept:]
        self._start = 1 if len(whole) >= kept else self._start
        return text, None


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    __slots__ = ("_held", "_markers", "_no_stop_trim", "_patterns", "matched")

    def __init__(
        self, stops: Iterable[str], no_stop_trim: bool = False, patterns: StopPatterns | None = None
    ) -> None:
        self._patterns = patterns
        self._markers = Markers(stops)
        self._no_stop_trim = no_stop_trim
        self._held = ""
        self.matched: str | None = None  # once set, the text is over

    def push(self, text: str, too_soon: bool = False) -> str:
        """The text that is now safe to send. If `too_soon`, a stop string ending in it is text."""
        if self.matched is not None:
            return ""
        pattern = None
        if self._patterns and text:
            text, pattern = self._patterns.cut(text, too_soon)
        text = self._held + text
        searched = len(text) if too_soon else len(self._held)
        place, self.matched = self._markers.find(text, searched=searched)
        if self.matched is None:
            if pattern is not None:
                self.matched, place = pattern, len(text)
            self._held = text[place:]
            return text[:place]
        self._held = ""
        return text[:place] + self.matched if self._no_stop_trim else text[:place]

    def flush(self) -> str:
        """At the end: what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held
