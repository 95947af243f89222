"""Counts the tokens that a reply spends on reasoning."""

from ferrule.text.parsers.formats import END_THINK, THINK
from ferrule.text.parsers.reply import ReplyFormat
from ferrule.text.stop import StopStrings


class ReasoningCounter:
    """The tags count, as in SGLang. The start of a tool call that ends the reasoning does not."""

    def __init__(self, form: ReplyFormat) -> None:
        self.tokens = 0
        self._seen = self._before_end = 0
        self._opening = None if form.thinking == "open" else ""  # None once inside
        self._ends = StopStrings(form.reasoning_ends)
        self._over = False

    def push(self, text: str) -> None:
        """Take the text of one token."""
        if self._over:
            return
        self._seen += 1
        if self._opening is not None:
            self._opening = text = (self._opening + text).lstrip()
            if not text.startswith(THINK):
                self._over = not THINK.startswith(text)
                return
            self._opening = None
        if self._ends.push(text):
            self._before_end = self._seen
        self._over = self._ends.matched is not None
        self.tokens = self._seen if self._ends.matched in (None, END_THINK) else self._before_end
