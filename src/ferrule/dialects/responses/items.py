"""The items of a conversation, and the chat messages that they make."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from ferrule.dialects.responses.tools import ToolList, custom_arguments, flat_name
from ferrule.engine.input.json_body import Json
from ferrule.engine.input.sampling_options import Name
from ferrule.utils.errors import BadRequest

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class ItemPart(Struct, omit_defaults=True):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class Item(Struct, omit_defaults=True):
    """One struct for all kinds, because a message may come with no `type`."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: Name | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None
    tools: ToolList | None = None


def check_items(items: list[Item]) -> None:
    needed = dict.fromkeys(_CALLS, "name") | dict.fromkeys(_RESULTS, "output") | {"message": "role"}
    for index, item in enumerate(items):
        if item.type in needed and getattr(item, needed[item.type]) is None:
            raise BadRequest("This field is required.", f"input[{index}].{needed[item.type]}")


def without_earlier_reasoning(items: list[Item]) -> list[Item]:
    last = max((n for n, item in enumerate(items) if item.role == "user"), default=0)
    return [item for n, item in enumerate(items) if n > last or item.type != "reasoning"]


def messages_of(items: list[Item]) -> Iterator[Json]:
    """Neighbouring reasoning, text and calls make one assistant message."""
    turn: list[Item] = []
    for item in items:
        if item.type == "additional_tools":
            continue
        by_model = item.type in ("reasoning", *_CALLS) or item.role == "assistant"
        if turn and (not by_model or turn[-1].type == item.type == "message"):
            yield _assistant_message(turn)
            turn = []
        if by_model:
            turn.append(item)
        elif item.type in _RESULTS:
            yield _message("tool", _text(item.output), tool_call_id=item.call_id)
        else:
            yield _message(item.role, _text(item.content))
    if turn:
        yield _assistant_message(turn)


def _assistant_message(turn: list[Item]) -> Json:
    text = "".join(_text(item.content) for item in turn if item.type == "message")
    thoughts = [_text(item.content or item.summary) for item in turn if item.type == "reasoning"]
    reasoning = "\n".join(filter(None, thoughts)) or None
    calls = [_call(item) for item in turn if item.type in _CALLS] or None
    return _message("assistant", text, reasoning_content=reasoning, tool_calls=calls)


def _call(item: Item) -> Json:
    is_custom = item.type == "custom_tool_call"
    function = {
        "name": flat_name(item.name or "", item.namespace),
        "arguments": custom_arguments(item.input or "") if is_custom else item.arguments,
    }
    return {"id": item.call_id, "type": "function", "function": function}


def _message(role: str | None, content: str, **fields: object) -> Json:
    absent = dict.fromkeys(("name", "reasoning_content", "tool_calls", "tool_call_id"))
    return {"role": role, "content": content} | absent | fields


def _text(content: str | list[ItemPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal for part in content)
    return content or ""
