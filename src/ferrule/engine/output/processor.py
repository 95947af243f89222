"""Turns a sequence's text into events. Tool calls and reasoning are parsed here only."""

from ferrule.engine.output.events import (
    Delta,
    Finished,
    OutputEvent,
    Reasoning,
    Started,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from ferrule.engine.sequence import SequenceInput
from ferrule.text.parsers import ReplyParser


class OutputProcessor:
    """For one sequence. A reply that is not streamed passes through as a single Delta."""

    def __init__(self, seq_input: SequenceInput) -> None:
        reply = seq_input.text.reply
        self._parser = ReplyParser(reply) if reply and reply.has_markup else None
        self._stream_reasoning = seq_input.text.stream_reasoning
        self._reasoning: list[str] = []
        self._started: Started | None = Started(seq_input.request.prompt, seq_input.echo)

    def process(self, delta: Delta) -> Delta:
        """Fills in the Delta's events."""
        events, parser, finish = delta.events, self._parser, delta.finish
        if self._started is not None:
            events.append(self._started)
            self._started = None
        if parser:
            events += self._parse(parser, delta.text, last=finish is not None)
        elif delta.text:
            events.append(Text(delta.text))
        if finish:
            can_run_calls = parser and parser.can_run_calls
            reason = "tool_calls" if can_run_calls and finish.kind == "stop" else finish.kind
            events.append(Finished(reason, finish.matched))
        return delta

    def _parse(self, parser: ReplyParser, text: str, last: bool) -> list[OutputEvent]:
        events: list[OutputEvent] = []
        for kind, piece, index in parser.push(text) + (parser.flush() if last else []):
            if kind == "reasoning":
                self._reasoning.append(piece)
            elif kind == "content":
                events.append(Text(piece))
            elif kind == "name":
                events.append(ToolCallStart(index, piece))
            else:
                events.append(ToolCallArguments(index, piece))
        if self._reasoning and (self._stream_reasoning or events or last):
            events.insert(0, Reasoning("".join(self._reasoning)))  # only a reply's start has any
            self._reasoning.clear()
        return events
