"""Finds strings in text that arrives in pieces, with the same result however it is cut."""

import re
from collections.abc import Iterable


class Markers:
    """A set of strings to look for. The one that ends first wins; of two such, the longer."""

    __slots__ = ("_first_char", "_starting_with")

    def __init__(self, strings: Iterable[str]) -> None:
        self._starting_with: dict[str, list[str]] = {}
        for string in sorted(filter(None, strings), key=len):
            self._starting_with.setdefault(string[0], []).append(string)
        self._first_char = re.compile("|".join(map(re.escape, self._starting_with)) or "(?!)")

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """The place of the winning marker in text[start:], and that marker.

        With no winner: None, and the place from which more text could still make one.
        """
        hold = place = limit = len(text)
        winner = None
        while found := self._first_char.search(text, start, limit):
            at = found.start()
            for marker in self._starting_with[found[0]]:
                if text.startswith(marker, at, limit):
                    # Only a marker that ends sooner can beat this one.
                    place, winner, limit = at, marker, at + len(marker) - 1
                    break
                if at < hold and at + len(marker) > len(text) and marker.startswith(text[at:]):
                    hold = at
            start = at + 1
        return (place, winner) if winner else (hold, None)


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    __slots__ = ("_held", "_markers", "_no_stop_trim", "matched")

    def __init__(self, stops: Iterable[str], no_stop_trim: bool = False) -> None:
        self._markers = Markers(stops)
        self._no_stop_trim = no_stop_trim
        self._held = ""
        self.matched: str | None = None  # once set, the text is over

    def push(self, text: str) -> str:
        """The text that is now safe to send."""
        if self.matched is not None:
            return ""
        text = self._held + text
        place, self.matched = self._markers.find(text)
        if self.matched is None:
            self._held = text[place:]
            return text[:place]
        self._held = ""
        return text[:place] + self.matched if self._no_stop_trim else text[:place]

    def flush(self) -> str:
        """At the end: what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held
