"""Follows a reply's reasoning token by token, for its count and for where the answer starts."""

from ferrule.text.parsers.reader import Read, Reader
from ferrule.text.parsers.reply import ReplyFormat, read_reasoning
from ferrule.text.stop import Markers


class ReasoningTracker:
    """The tags count, as in SGLang. The start of a tool call that ends the reasoning does not."""

    def __init__(self, form: ReplyFormat) -> None:
        self.tokens = 0
        self._seen = self._last_with_text = 0
        self._inside = self._over = False
        self._reader = Reader()
        self._before: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read(form)

    def push(self, text: str) -> tuple[str, str]:
        """Take one token's text. Gives what is now known to be before the answer, and in it."""
        self._seen += 1
        return self._split(text)

    def flush(self, text: str) -> tuple[str, str]:
        """The same for the last text, with all that was held back."""
        self._reader.ended = True
        return self._split(text)

    def _split(self, text: str) -> tuple[str, str]:
        if self._over:
            return "", text
        self._reader.feed(text)
        next(self._steps, None)
        if self._inside:
            self.tokens = self._seen
        parts = "".join(self._before), "".join(self._answer)
        self._before.clear()
        return parts

    def _read(self, form: ReplyFormat) -> Read[None]:
        reader = self._reader
        yield from read_reasoning(reader, form, self._reasoning, self._markup, self._end)
        if self._inside:  # A call has ended it, or the reply's end.
            self._inside = False
            self.tokens = self._last_with_text if (yield from reader.peek()) else self._seen
        for opening in form.text.openings:
            if (yield from reader.accept(opening)):
                self._before.append(reader.release())
                break
        self._over = True
        yield from reader.until(Markers(()), self._answer.append)

    def _reasoning(self, text: str) -> None:
        self._inside = True
        self._before.append(text)
        if text:
            self._last_with_text = self._seen

    def _markup(self, text: str) -> None:
        self._before.append(text)
        if text.strip():
            self.tokens = self._last_with_text = self._seen

    def _end(self) -> None:
        self._inside = False
