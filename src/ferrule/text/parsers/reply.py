"""Splits a reply into reasoning, content and tool calls as it streams, for every format."""

import json
import re
from typing import Literal, NamedTuple

from ferrule.protocol.request import Grammar
from ferrule.text.parsers.formats import END_THINK, THINK, Layout, Slot, ToolFormat
from ferrule.text.parsers.reader import Read, Reader, Sink
from ferrule.text.stop import Markers

_NEWLINES = re.compile(r"\n*")
_NAME = re.compile(r"[^\n<\[`]*")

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
    thinking: Thinking = "off"  # "open": the reply starts inside reasoning
    separate_reasoning: bool = True  # if not, reasoning is content, tags and all
    call_ends_reasoning: bool = False
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel: bool = True  # if not, calls after the first are content

    @property
    def reasoning_ends(self) -> list[str]:
        if self.tool_format and self.call_ends_reasoning:
            return [END_THINK, self.tool_format.trigger]
        return [END_THINK]


class ReplyParser:
    """Parses one reply, streamed or whole. Whatever is not a call of a known tool is content.

    A call starts once its name and the first brace of its arguments are there. Its arguments are
    passed on as the model writes them, so a call that is cut off has incomplete JSON.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self.calls = 0  # started so far
        self.cut_off = False
        """Whether the arguments of some call have not closed, so that a client cannot run it."""
        self._format = form
        self._reader = Reader()
        self._pending: list[tuple[Kind, int, list[str]]] = []
        self._steps = self._reply()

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

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text, self.calls - 1)

    def _reply(self) -> Read[None]:
        reader, tools = self._reader, self._format.tool_format
        if self._format.thinking != "off":
            yield from self._reasoning()
        if tools:
            yield from reader.space()
            if tools.bare and (yield from reader.sees("{")):
                yield from self._calls(tools)
            triggers = Markers([tools.trigger])
            while True:
                if not (yield from reader.sees(tools.trigger)):
                    held = reader.release()
                    if held.strip() or not self.calls or (yield from reader.peek()):
                        self._content(held)  # but not the whitespace after the last call
                    if not (yield from reader.until(triggers, self._content)):
                        return
                self._spill_markup()
                reader.take(len(tools.trigger), reader.hold)
                yield from self._calls(tools)
        self._content(reader.release())
        yield from reader.until(Markers(()), self._content)

    def _spill_markup(self) -> None:
        """Before a trigger: held whitespace goes with the next call, and the rest is content."""
        held = self._reader.release()
        (self._content if held.strip() else self._reader.hold)(held)

    def _reasoning(self) -> Read[None]:
        reader, form = self._reader, self._format
        tagged = yield from reader.accept(THINK)
        if not tagged and form.thinking == "optional":
            return
        sink: Sink = self._content
        markup: Sink = self._content
        if form.separate_reasoning:
            sink, markup = lambda text: self._emit("reasoning", text), lambda text: None
        (markup if tagged else sink)(reader.release())
        yield from reader.run(_NEWLINES, markup if tagged else sink)
        if (yield from reader.until(Markers(form.reasoning_ends), sink)) == END_THINK:
            reader.take(len(END_THINK), markup)
            yield from reader.run(_NEWLINES, markup)

    def _calls(self, tools: ToolFormat) -> Read[None]:
        """Read a group of calls as far as it is well formed. What is left held is content."""
        reader = self._reader
        for layout in tools.layouts:
            if not (yield from reader.accept(layout.lead)):
                continue
            while (yield from self._call(layout)):
                reader.release()
                if layout.close and (yield from reader.accept(layout.close)):
                    reader.release()
                    yield from reader.space()
                    return
                if not (yield from reader.accept(layout.separator)):
                    return
            return

    def _call(self, layout: Layout) -> Read[bool]:
        reader, name = self._reader, ""
        for item in layout.call:
            yield from reader.space()
            if item is Slot.OBJECT:
                done = yield from self._object()
            elif item is Slot.NAME:
                parts: list[str] = []
                yield from reader.run(_NAME, parts.append)
                reader.hold(written := "".join(parts))
                done = self._may_call(name := written.strip())
            elif item is Slot.ARGUMENTS:
                done = (yield from reader.sees("{")) and (yield from self._stream(name))
            else:
                done = yield from reader.accept(item)
            if not done:
                return False
        return True

    def _object(self) -> Read[bool]:
        """Read {"name": ..., "arguments": ...}, with the keys in any order."""
        reader, name, arguments, others, started = self._reader, "", None, False, False
        more = yield from reader.accept("{")
        while more:
            key = _string((yield from self._value()))
            if key is None or not (yield from reader.accept(":")):
                return False
            yield from reader.space()
            is_arguments = key in ("arguments", "parameters") and not started
            if is_arguments and name and (yield from reader.sees("{")):
                if not (started := (yield from self._stream(name))):
                    return False
            elif not (value := (yield from self._value())):
                return False
            elif is_arguments:  # before the name, or as a string that holds the JSON
                arguments = _string(value) or value
            elif key == "name" and not started:
                if not self._may_call(name := _string(value) or ""):
                    return False
            else:
                others = True
            more = yield from reader.accept(",")
        if not name or not (yield from reader.accept("}")):
            return False
        if not started:
            if arguments is None and not others:
                arguments = "{}"
            if not arguments or not arguments.startswith("{"):
                return False
            self._start(name)
            self._arguments(arguments)
        reader.release()
        return True

    def _value(self) -> Read[str]:
        """Hold one JSON value and return its text, or "" if it did not close."""
        parts: list[str] = []
        yield from self._reader.space()
        closed = yield from self._reader.json_value(parts.append)
        self._reader.hold(text := "".join(parts))
        return text if closed else ""

    def _may_call(self, name: str) -> bool:
        return name in self._format.tool_names and (self._format.parallel or not self.calls)

    def _start(self, name: str) -> None:
        self._reader.release()
        self._emit("name", name, self.calls)
        self.calls += 1

    def _stream(self, name: str) -> Read[bool]:
        self._start(name)
        earlier, self.cut_off = self.cut_off, True
        closed = yield from self._reader.json_value(self._arguments)
        self.cut_off = earlier or not closed
        return closed


def _string(text: str) -> str | None:
    """The value of a JSON string. None for anything else, and for half a surrogate pair."""
    if not text.startswith('"'):
        return None
    try:
        value: str = json.loads(text)
        value.encode()
    except ValueError:
        return None
    return value
