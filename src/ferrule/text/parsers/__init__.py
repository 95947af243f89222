"""Tool calls and reasoning: picks a model's formats, and from them the format of each reply."""

from ferrule.protocol.request import Grammar
from ferrule.text.parsers import formats
from ferrule.text.parsers.constraints import Tools, after_reasoning, forced_calls
from ferrule.text.parsers.formats import END_THINK, REASONING_FORMATS, THINK, TOOL_FORMATS
from ferrule.text.parsers.reply import Piece, ReplyFormat, ReplyParser, Thinking
from ferrule.text.parsers.usage import ReasoningCounter
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError

__all__ = [
    "ModelFormats",
    "Piece",
    "ReasoningCounter",
    "ReplyFormat",
    "ReplyParser",
    "check_parser_names",
]


class ModelFormats:
    """How one model writes tool calls and reasoning."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_source: str,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        """The last two are the flags' values: a format's name, "auto" or "none"."""
        check_parser_names(tool_call_parser, reasoning_parser)
        self._tokenizer = tokenizer
        self._template_opens_thoughts = formats.opens_thoughts(template_source)
        detected = formats.detect_tool_format(template_source)
        self.tool_call_parser = _pick(tool_call_parser, detected)
        detected = formats.detect_reasoning_format(template_source)
        self.reasoning_parser = _pick(reasoning_parser, detected)

    def reply_format(
        self,
        prompt: str,
        *,
        tools: Tools | None = None,
        forced: bool = False,
        parallel: bool = True,
        grammar: Grammar | None = None,
        continued: str | None = None,
        separate_reasoning: bool = True,
    ) -> ReplyFormat:
        """The format of replies to a rendered chat.

        `tools` are those that may be called: none under tool_choice "none", one for a named
        function. `forced` demands a call. `grammar` is the request's own constraint, which then
        applies after any reasoning. `continued` is the last message under continue_final_message.
        """
        tool_format = TOOL_FORMATS.get(self.tool_call_parser or "") if tools else None
        if tools and forced:
            tool_format = tool_format or formats.JSON_LIST
            grammar = forced_calls(tool_format, tools, parallel, self._tokenizer)
        elif grammar:
            tool_format = None  # the reply is the constrained text, whatever it looks like

        reasoning = REASONING_FORMATS.get(self.reasoning_parser or "")
        thinking: Thinking = "off"
        if reasoning:
            # A template that can write the opening tag says by its absence that no thought is open.
            implied = reasoning.always and not self._template_opens_thoughts
            thinking = _thinking(prompt, continued, implied)
        if grammar and thinking != "off":
            grammar = after_reasoning(grammar, thinking == "open", self._tokenizer)

        markup = tool_format.markup if tool_format else ""
        markup += f"{THINK} {END_THINK}" if thinking != "off" else ""
        added = self._tokenizer.added_tokens if markup else {}
        return ReplyFormat(
            grammar=grammar,
            keep=frozenset(token_id for text, token_id in added.items() if text in markup),
            thinking=thinking,
            separate_reasoning=separate_reasoning,
            call_ends_reasoning=bool(reasoning and reasoning.ends_at_call and not grammar),
            tool_format=tool_format,
            tool_names=frozenset(tools or ()),
            parallel=parallel,
        )


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    """Refuse a value of the two flags that names no format."""
    for flag, value, known in (
        ("--tool-call-parser", tool_call_parser, list(TOOL_FORMATS)),
        ("--reasoning-parser", reasoning_parser, list(REASONING_FORMATS)),
    ):
        if value not in ("auto", "none", *known):
            raise StartError(f"{flag} {value} is not known. Use auto, none, {', '.join(known)}.")


def _pick(value: str, detected: str | None) -> str | None:
    return {"auto": detected, "none": None}.get(value, value)


def _thinking(prompt: str, continued: str | None, implied: bool) -> Thinking:
    """Only the reply's own start counts: earlier messages may well mention the tags."""
    if continued:
        return "open" if continued.rfind(THINK) > continued.rfind(END_THINK) else "off"
    end = prompt.rstrip()
    if end.endswith(END_THINK):
        return "off"
    if end.endswith(formats.END_TOOL_OUTPUTS):  # DeepSeek's models answer a tool's result at once
        return "optional"
    return "open" if implied or end.endswith(THINK) else "optional"
