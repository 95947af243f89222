"""How each family of models writes tool calls and reasoning, as tables, and how to tell which."""

from enum import Enum
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"


class Slot(Enum):
    NAME = "a tool's bare name"
    ARGUMENTS = "a JSON object of arguments"
    OBJECT = "a JSON object that holds the name and the arguments"


class Layout(NamedTuple):
    """What follows a trigger: lead, call, (separator, call)*, close. Whitespace is optional."""

    lead: str
    call: tuple[str | Slot, ...]
    separator: str
    close: str = ""


class ToolFormat(NamedTuple):
    """Both the parser and the grammar for forced calls are derived from this."""

    trigger: str
    layouts: tuple[Layout, ...]  # the first whose lead is there applies
    arguments_key: str = "arguments"
    bare: bool = False  # a reply that starts with "{" may be a call without the trigger

    @property
    def markup(self) -> str:
        """All the fixed text of the format."""
        pieces = [p for x in self.layouts for p in (x.lead, *x.call, x.separator, x.close)]
        return " ".join([self.trigger, *(piece for piece in pieces if isinstance(piece, str))])


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEP, _BEGIN, _END = map(_deepseek, ("tool sep", "tool call begin", "tool call end"))
_BEGIN_ALL, _END_ALL = _deepseek("tool calls begin"), _deepseek("tool calls end")
END_TOOL_OUTPUTS = _deepseek("tool outputs end")
_V3_CALL = (f"function{_SEP}", Slot.NAME, "\n```json\n", Slot.ARGUMENTS, f"\n```{_END}")
_V31_CALL = (Slot.NAME, _SEP, Slot.ARGUMENTS, _END)

TOOL_FORMATS = {
    "qwen": ToolFormat(
        "<tool_call>", (Layout("\n", (Slot.OBJECT, "\n</tool_call>"), "\n<tool_call>\n"),)
    ),
    "llama3": ToolFormat(
        "<|python_tag|>", (Layout("", (Slot.OBJECT,), "; "),), "parameters", bare=True
    ),
    "mistral": ToolFormat(
        "[TOOL_CALLS]",
        (
            Layout(" [", (Slot.OBJECT,), ", ", "]"),
            Layout("", (Slot.NAME, "[ARGS]", Slot.ARGUMENTS), "[TOOL_CALLS]"),
        ),
    ),
    "deepseekv3": ToolFormat(_BEGIN_ALL, (Layout(_BEGIN, _V3_CALL, f"\n{_BEGIN}", _END_ALL),)),
    "deepseekv31": ToolFormat(_BEGIN_ALL, (Layout(_BEGIN, _V31_CALL, _BEGIN, _END_ALL),)),
}
TOOL_FORMATS |= {"qwen25": TOOL_FORMATS["qwen"], "hermes": TOOL_FORMATS["qwen"]}

JSON_LIST = ToolFormat("[", (Layout("", (Slot.OBJECT,), ", ", "]"),))
"""For forced calls from a model that has no format of its own."""


class ReasoningFormat(NamedTuple):
    always: bool  # a reply starts inside reasoning, even if the template never writes the tag
    ends_at_call: bool  # a tool call ends reasoning too


REASONING_FORMATS = {
    "deepseek-r1": ReasoningFormat(always=True, ends_at_call=False),
    "qwen3-thinking": ReasoningFormat(always=True, ends_at_call=True),
    "qwen3": ReasoningFormat(always=False, ends_at_call=True),
    # Its template ends the prompt with the opening tag when asked to think.
    "deepseek-v3": ReasoningFormat(always=False, ends_at_call=True),
}


def detect_tool_format(template: str) -> str | None:
    """The format in which a chat template writes earlier calls."""
    if _BEGIN_ALL in template:
        return "deepseekv3" if "```json" in template else "deepseekv31"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    # Others borrow the tag and put XML inside it.
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return "qwen"
    if "<|start_header_id|>" in template and "ipython" in template:
        return "llama3"
    return None


def opens_thoughts(template: str) -> bool:
    """Whether a chat template writes the opening tag itself before some replies."""
    return THINK in _reply_start(template)


def _reply_start(template: str) -> str:
    return template.rpartition("add_generation_prompt")[2]


def detect_reasoning_format(template: str) -> str | None:
    if THINK not in template and END_THINK not in template:
        return None
    if _deepseek("Assistant") in template:
        return "deepseek-v3" if "thinking" in template else "deepseek-r1"
    reply_start = _reply_start(template)
    always = THINK in reply_start and END_THINK not in reply_start and "thinking" not in reply_start
    return "qwen3-thinking" if always else "qwen3"
