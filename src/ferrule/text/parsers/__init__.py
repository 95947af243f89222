"""Tool calls and reasoning: finds a model's syntax, and from it the format of each reply."""

import logging
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from ferrule.protocol.request import Grammar
from ferrule.text.parsers import named
from ferrule.text.parsers.constraints import ReplyGrammar
from ferrule.text.parsers.named import CALL_SYNTAXES, PLAIN, TEXT_SYNTAXES, Syntaxes
from ferrule.text.parsers.probe import ProbeError, Render, TemplateProbe
from ferrule.text.parsers.reply import Piece, ReplyFormat, ReplyParser, Thinking
from ferrule.text.parsers.syntax import TextSyntax, Tools, words
from ferrule.text.parsers.usage import ReasoningTracker
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, StartError

__all__ = [
    "ModelFormats",
    "Piece",
    "ReasoningTracker",
    "ReplyFormat",
    "ReplyParser",
    "check_parser_names",
]

log = logging.getLogger("ferrule")


class _Found(NamedTuple):
    calls: Syntaxes
    text: TextSyntax
    shows_tools: bool
    writes_calls: bool
    problem: str  # why there are no `calls`


class ModelFormats:
    """How one model writes tool calls and reasoning. Its template is probed when first needed."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_source: str,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        render: Render = lambda *_: "",
        ends: Iterable[str] = (),
    ) -> None:
        """The parsers are the flags' values. `ends` are the texts that end the model's turn."""
        check_parser_names(tool_call_parser, reasoning_parser)
        self._tokenizer, self._source = tokenizer, template_source
        self._tool_flag, self._reasoning_flag = tool_call_parser, reasoning_parser
        self._render, self._ends = render, tuple(ends)

    @property
    def template_shows_tools(self) -> bool:
        return self._found.shows_tools

    @property
    def template_writes_calls(self) -> bool:
        return self._found.writes_calls

    @property
    def tool_call_parser(self) -> str | None:
        """The name of the syntax in use, or "auto" for one that only the template knows."""
        if self._tool_flag == "none" or not self._found.calls:
            return None
        first = self._found.calls[0]
        spelling = words(first.open + first.call)
        same = (
            n for n, s in CALL_SYNTAXES.items() if spelling in [words(c.open + c.call) for c in s]
        )
        return next(same, "auto") if self._tool_flag == "auto" else self._tool_flag

    @property
    def reasoning_parser(self) -> str | None:
        if not (think := self._found.text.think):
            return None
        same = (
            name for name, one in TEXT_SYNTAXES.items() if one and words(one.think) == words(think)
        )
        return next(same, "auto") if self._reasoning_flag == "auto" else self._reasoning_flag

    def spell_calls(self, calls: Iterable[tuple[str, str]]) -> str:
        """Names and JSON arguments as the model writes them, for a template that cannot."""
        found = self._found
        return (found.calls if found.shows_tools and found.calls else PLAIN)[0].spell(calls)

    def reply_format(
        self,
        prompt: str,
        *,
        tools: Tools | None = None,
        strict: Collection[str] = (),
        forced: bool = False,
        parallel: bool = True,
        grammar: Grammar | None = None,
        continued: str | None = None,
        separate_reasoning: bool = True,
    ) -> ReplyFormat:
        """The format of replies to a rendered chat.

        `tools` are those that may be called: none under tool_choice "none", one for a named
        function. `strict` names those whose arguments must fit, and `forced` demands a call.
        `grammar` is the request's own constraint, for an answer that is no call.
        `continued` is the last message under continue_final_message.
        """
        found, tools = self._found, tools or {}
        if tools and found.problem:
            raise BadRequest(found.problem, "tools")
        calls = found.calls if tools and (forced or self._tool_flag != "none") else ()
        text, thinking = found.text, self._thinking(prompt, continued)
        if continued and thinking == "off":
            text = text._replace(openings=())
        if grammar and not forced:  # The constrained text is text, whatever it looks like.
            calls = tuple(call._replace(after_text=False) for call in calls)

        builder = ReplyGrammar(self._tokenizer, text, calls, tools, strict, parallel)
        if calls and forced:
            grammar = builder.forced_calls(thinking)
        elif grammar:
            grammar = builder.calls_or_answer(thinking, grammar)
        elif calls and strict:
            grammar = builder.calls_or_text(thinking)
        if grammar:
            text = text._replace(call_ends_reasoning=False)

        shown = text if thinking != "off" else text._replace(think="", end_think="")
        markup = " ".join([shown.markup, *(call.markup for call in calls)]).strip()
        added = self._tokenizer.added_tokens if markup else {}
        keep = frozenset(token_id for token, token_id in added.items() if token in markup)
        # Only arguments that are not JSON need their schemas while the reply is read.
        tools = tools if any(call.arguments for call in calls) else dict.fromkeys(tools)
        return ReplyFormat(
            grammar, keep, text, thinking, separate_reasoning, calls, tools, parallel
        )

    @cached_property
    def _found(self) -> _Found:
        probe = TemplateProbe(self._render, self._source, self._ends)
        writes_calls, problem = probe.writes_calls(), ""
        calls = PLAIN if self._tool_flag == "none" else CALL_SYNTAXES.get(self._tool_flag, ())
        try:
            calls = calls or self._call_syntaxes(probe, writes_calls)
        except ProbeError as error:
            problem = (
                f"This model's tool calls cannot be parsed from its chat template: {error}. "
                "Start the server with --tool-call-parser, or with another --chat-template."
            )
            log.warning("%s", problem)
        if not probe.shows_tools and PLAIN[0] not in calls:
            calls += PLAIN
        text = TEXT_SYNTAXES.get(self._reasoning_flag) or probe.text
        if words(text.think) == words(probe.text.think):  # The template knows the rest.
            text = probe.text._replace(
                always_thinks=text.always_thinks, call_ends_reasoning=text.call_ends_reasoning
            )
        if self._reasoning_flag == "none" or not (text.think or writes_calls):
            text = TextSyntax()
        return _Found(calls, text, probe.shows_tools, writes_calls, problem)

    def _call_syntaxes(self, probe: TemplateProbe, writes_calls: bool) -> Syntaxes:
        if not writes_calls:
            for texts, name in named.ANNOUNCED.items():
                # A model that is shown tools may know its syntax from training alone.
                tokens = self._tokenizer.added_tokens if probe.shows_tools else {}
                if all(text in self._source or text in tokens for text in texts):
                    return CALL_SYNTAXES[name]
            if probe.shows_tools:
                raise ProbeError("it lists tools, but does not say how to call one")
            return ()
        try:
            calls = probe.call_syntaxes()
        except ProbeError:
            if probe.shows_tools:
                raise
            return ()  # The prompt will describe the plain syntax.
        for text, name in named.ALSO_WRITTEN.items():
            others = CALL_SYNTAXES[name]
            if text in self._source and calls[0].trigger in [other.trigger for other in others]:
                # Llama 3's template refuses a second call, though the model may write one.
                calls = others + calls if name == "llama3" else calls + others
        return calls

    def _thinking(self, prompt: str, continued: str | None) -> Thinking:
        """Only the reply's own start counts: earlier messages may well mention the tags."""
        text = self._found.text
        think, end_think = text.think.strip(), text.end_think.strip()
        if not think:
            return "off"
        if continued:
            return "open" if continued.rfind(think) > continued.rfind(end_think) else "off"
        end = prompt.rstrip()
        if end.endswith(think):
            return "open"
        if end.endswith(end_think) and not text.channels:
            return "off"
        # A template that can write the opening tag says by its absence that no thought is open.
        template_opens = think in self._source.rpartition("add_generation_prompt")[2]
        after_result = end.endswith(named.END_TOOL_OUTPUTS)  # DeepSeek's models answer at once
        return "open" if text.always_thinks and not (template_opens or after_result) else "optional"


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    """Refuse a value of the two flags that names no syntax."""
    for flag, value, known in (
        ("--tool-call-parser", tool_call_parser, sorted(CALL_SYNTAXES)),
        ("--reasoning-parser", reasoning_parser, sorted(TEXT_SYNTAXES)),
    ):
        if value not in ("auto", "none", *known):
            raise StartError(f"{flag} {value} is not known. Use auto, none, {', '.join(known)}.")
