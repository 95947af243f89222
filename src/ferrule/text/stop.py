"""Finds strings in text that arrives in pieces, with the same result however it is cut."""

import re
from collections.abc import Iterable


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


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    __slots__ = ("_held", "_markers", "_no_stop_trim", "matched")

    def __init__(self, stops: Iterable[str], no_stop_trim: bool = False) -> None:
        self._markers = Markers(stops)
        self._no_stop_trim = no_stop_trim
        self._held = ""
        self.matched: str | None = None  # once set, the text is over

    def push(self, text: str, too_soon: bool = False) -> str:
        """The text that is now safe to send. If `too_soon`, a stop string ending in it is text."""
        if self.matched is not None:
            return ""
        text = self._held + text
        searched = len(text) if too_soon else len(self._held)
        place, self.matched = self._markers.find(text, searched=searched)
        if self.matched is None:
            self._held = text[place:]
            return text[:place]
        self._held = ""
        return text[:place] + self.matched if self._no_stop_trim else text[:place]

    def flush(self) -> str:
        """At the end: what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held
