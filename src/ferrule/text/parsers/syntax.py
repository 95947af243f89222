"""Describes how a model spells calls and reasoning. The parser and the grammar both follow this.

A pattern is the model's own text, with one of the slots below for each part that varies.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

NAME = "\ue000"  # a tool's name
ARGUMENTS = "\ue001"  # all of its arguments
OBJECT = "\ue002"  # a JSON object that holds both
KEY = "\ue003"  # one argument's name
VALUE = "\ue004"
ID = "\ue005"  # a call's id
INDEX = "\ue006"  # a call's number
SLOTS = "\ue000-\ue006"  # for a regex's class

TAG = rf"<[^<>\s{SLOTS}]+>|\[/?[A-Z][A-Z_ ]+\]"
"""A regex for what is usually one token of markup."""

Tools = Mapping[str, Mapping[str, Any] | None]
"""Each tool's name, and the schema of its parameters if it has any."""


class ArgumentSyntax(NamedTuple):
    """Arguments that are written one by one. A VALUE that ends its pattern is a literal."""

    patterns: tuple[tuple[str, str], ...]  # a JSON type or "any", and an argument of that type
    separator: str = ""
    quote: str = ""  # a token that stands for the quotation mark inside literals
    python: bool = False  # whether true is spelled True

    def pattern(self, kind: str) -> str:
        return next(pattern for own, pattern in self.patterns if own in (kind, "any"))

    def spell(self, arguments: str) -> str:
        """Text that is no JSON object stays as it is."""
        try:
            pairs = json.loads(arguments).items()
        except (ValueError, AttributeError, RecursionError):
            return arguments
        texts = []
        for key, value in pairs:
            pattern = self.pattern("string" if isinstance(value, str) else "object")
            if pattern.endswith(VALUE) or not isinstance(value, str):
                value = json.dumps(value, ensure_ascii=False)
            texts.append(pattern.translate(str.maketrans({KEY: key, VALUE: value})))
        return self.separator.join(texts)


class CallSyntax(NamedTuple):
    """A list of calls is: open, call, (separator, call)*, close."""

    open: str
    call: str
    separator: str | None = None  # None if there is no second call
    close: str = ""
    object: str = ""  # the pattern of OBJECT
    arguments: ArgumentSyntax | None = None  # None for a JSON object
    after_text: bool = True  # if not, calls can only start the answer
    follows_text: bool = False  # a second form, whose `open` ends the text before it

    @property
    def trigger(self) -> str:
        """The first word, by which calls are found in text. Empty if that is the name."""
        first = words(self.open + self.call)[0]
        return "{" if first == OBJECT else "" if first in (NAME, ID, INDEX) else first

    @property
    def markup(self) -> str:
        patterns = [pattern for _, pattern in self.arguments.patterns] if self.arguments else []
        return " ".join([self.open, self.call, self.separator or "", self.close, *patterns])

    def spell(self, calls: Iterable[tuple[str, str]]) -> str:
        """Calls, each a name and the JSON text of its arguments."""
        whole, texts = self.call.replace(OBJECT, self.object), []
        for index, (name, arguments) in enumerate(calls):
            slots = {NAME: name, INDEX: str(index), ID: f"{index:09}"}
            slots[ARGUMENTS] = self.arguments.spell(arguments) if self.arguments else arguments
            lead = self.open if self.separator is None or not index else self.separator
            texts.append((lead + whole).translate(str.maketrans(slots)))
        return "".join(texts) + self.close


class TextSyntax(NamedTuple):
    """A reply starts: (think, reasoning, end_think)?, one of the answer's openings."""

    think: str = ""
    end_think: str = ""
    openings: tuple[str, ...] = ()
    closing: str = ""  # between an answer and the end of the turn
    always_thinks: bool = False  # a reply starts inside reasoning, though no prompt says so
    call_ends_reasoning: bool = True
    channels: bool = False  # each part is a message of its own, so `end_think` ends a prompt too

    @property
    def markup(self) -> str:
        return " ".join([self.think, self.end_think, *self.openings, self.closing])


@cache
def words(pattern: str) -> tuple[str, ...]:
    """The parts of a pattern, between which a model may write any whitespace or none."""
    return tuple(filter(None, re.split(rf"\s+|(?<=>)(?=<)|([{SLOTS}])", pattern)))


def is_tag(trigger: str) -> bool:
    """Whether this is markup that ordinary text does not hold, unlike "{" or "["."""
    return bool(re.match(rf"{TAG}|<\w", trigger))


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
