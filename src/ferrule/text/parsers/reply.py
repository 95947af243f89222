"""Splits a reply into reasoning, content and tool calls as it streams, for every syntax."""

import re
from collections.abc import Callable
from types import MappingProxyType
from typing import Literal, NamedTuple

from ferrule.protocol.request import Grammar
from ferrule.text.parsers.calls import CallReader
from ferrule.text.parsers.reader import Read, Reader, Sink
from ferrule.text.parsers.syntax import CallSyntax, TextSyntax, Tools, is_tag, leading_space, words
from ferrule.text.stop import Markers

_NEWLINES = re.compile(r"\n*")
# A longer stretch that was no call is not searched again, which keeps the time linear.
_MAX_REREAD_CHARACTERS = 256

Kind = Literal["content", "reasoning", "name", "arguments"]
Thinking = Literal["off", "optional", "open"]


class Piece(NamedTuple):
    """A part of a reply. A "name" comes whole and starts a call; its "arguments" follow."""

    kind: Kind
    text: str
    call: int = 0  # which call a name or arguments belong to


class ReplyFormat(NamedTuple):
    """How to constrain and read the replies to one request. The default is plain text."""

    grammar: Grammar | None = None  # for the Request, once validated
    keep: frozenset[int] = frozenset()  # for the Detokenizer: special tokens that are markup
    text: TextSyntax = TextSyntax()
    thinking: Thinking = "off"  # "open": the reply starts inside reasoning
    separate_reasoning: bool = True  # if not, reasoning is content, tags and all
    calls: tuple[CallSyntax, ...] = ()
    tools: Tools = MappingProxyType({})
    parallel: bool = True  # if not, calls after the first are dropped

    @property
    def has_markup(self) -> bool:
        return bool(self.calls or self.thinking != "off" or self.text.openings or self.text.closing)


def read_reasoning(
    reader: Reader, form: ReplyFormat, sink: Sink, markup: Sink, on_end: Callable[[], None]
) -> Read[None]:
    """Read up to the answer. `on_end` hears of the tag that ends the reasoning."""
    if form.thinking == "off":
        return
    end = form.text.end_think.strip()
    if (yield from reader.accept(form.text.think)):
        markup(reader.release())
        yield from reader.run(_NEWLINES, markup)
    elif form.thinking == "optional":
        if (yield from reader.accept(end)):  # Some models say so when they skip reasoning.
            markup(reader.release())
            yield from reader.run(_NEWLINES, markup)
        return
    triggers = [call.trigger for call in form.calls if form.text.call_ends_reasoning]
    ends = Markers([end, *(one for one in triggers if is_tag(one) and one not in end)])
    sink("")  # The reasoning has begun.
    if (yield from reader.until(ends, sink)) == end:
        reader.take(len(end), markup)
        on_end()
        yield from reader.run(_NEWLINES, markup)


class ReplyParser:
    """Parses one reply, streamed or whole. Whatever is not a call of a known tool is content."""

    def __init__(self, form: ReplyFormat) -> None:
        self._format = form
        self._reader = Reader()
        self._calls = CallReader(
            self._reader,
            form.tools,
            form.parallel,
            lambda name: self._emit("name", name, self.calls - 1),
            lambda text: self._emit("arguments", text, self.calls - 1),
        )
        self._pending: list[tuple[Kind, int, list[str]]] = []
        self._steps = self._reply()

    @property
    def calls(self) -> int:
        """How many have started."""
        return self._calls.calls

    @property
    def can_run_calls(self) -> bool:
        """After `flush`: whether there are calls, all with a whole JSON object of arguments."""
        return self.calls > 0 and not self._calls.cut_off

    def push(self, text: str) -> list[Piece]:
        """What this text adds to the reply."""
        self._reader.feed(text)
        next(self._steps, None)
        pieces = [Piece(kind, "".join(texts), call) for kind, call, texts in self._pending]
        self._pending.clear()
        return pieces

    def flush(self) -> list[Piece]:
        """At the end: what was held back."""
        self._reader.ended = True
        return self.push("")

    def _emit(self, kind: Kind, text: str, call: int = 0) -> None:
        if not text:
            return
        if self._pending and self._pending[-1][:2] == (kind, call):
            self._pending[-1][2].append(text)
        else:
            self._pending.append((kind, call, [text]))

    def _content(self, text: str) -> None:
        self._emit("content", text)

    def _reply(self) -> Read[None]:
        reader, form = self._reader, self._format
        sink: Sink = self._content
        markup: Sink = self._content
        if form.separate_reasoning:
            sink, markup = lambda text: self._emit("reasoning", text), lambda text: None
        yield from read_reasoning(reader, form, sink, markup, lambda: None)
        if not (yield from self._any_calls(form.calls)):
            for opening in form.text.openings:
                if (yield from reader.accept(opening)):
                    reader.release()
                    if opening.endswith("\n"):
                        yield from reader.run(_NEWLINES, lambda text: None)
                    break
        in_text = tuple(call for call in form.calls if call.after_text and call.trigger)
        # The template's own whitespace before a call is no part of the text.
        triggers = {s + call.trigger for call in in_text for s in ("", leading_space(call.open))}
        markers = Markers([*triggers, *words(form.text.closing)[:1]])
        while (yield from reader.until(markers, self._content)):
            self._calls.looked_at = 0
            if (yield from self._any_calls(in_text)):
                continue
            if form.text.closing and (yield from reader.accept(form.text.closing)):
                reader.release()
                continue
            length = self._calls.looked_at
            reader.take(length if length > _MAX_REREAD_CHARACTERS else 1, self._content)

    def _any_calls(self, syntaxes: tuple[CallSyntax, ...]) -> Read[bool]:
        """Read lists of calls, and the whitespace between them and at the end of the reply."""
        reader, found, more = self._reader, False, True
        while more:
            more = False
            for syntax in syntaxes:
                if more := (yield from self._calls.read(syntax)):
                    found = True
                    break
        if found:
            mark = reader.mark()
            yield from reader.space()
            if (yield from reader.peek()):
                reader.rewind(mark)
            reader.release()
        return found
