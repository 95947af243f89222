"""Function, namespace and custom tools, which the model sees as one flat list of functions."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ferrule.engine import limits
from ferrule.engine.input.generate_input import ToolSpec
from ferrule.engine.input.sampling_options import Name
from ferrule.utils.errors import BadRequest


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: Name
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponsesTool] | None" = None  # of a namespace


ToolList = Annotated[list[ResponsesTool], Meta(max_length=limits.MAX_TOOLS)]


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponsesToolChoice] | None" = None  # the allowed ones


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """With no dot, which some models' syntaxes cannot have in a name."""
    return f"{namespace}__{name}" if namespace else name


def served(tools: list[ResponsesTool]) -> list[ResponsesTool]:
    """Leaves out OpenAI's built-in tools, such as web_search, which Codex offers unasked."""
    return [tool for tool in tools if tool.type in ("function", "custom", "namespace")]


def flatten(tools: list[ResponsesTool], field: str) -> Iterator[tuple[ToolSpec, Callee]]:
    for index, tool in enumerate(tools):
        where = f"{field}[{index}]"
        if tool.type in ("function", "custom"):
            yield _as_function(tool, None, where)
        elif tool.type == "namespace":
            for place, member in enumerate(tool.tools or ()):
                if member.type not in ("function", "custom"):
                    message = "A namespace holds only function and custom tools."
                    raise BadRequest(message, f"{where}.tools[{place}].type")
                spec, callee = _as_function(member, _name(tool, where), f"{where}.tools[{place}]")
                if place == 0 and tool.description:  # the namespace's is shown once
                    spec.description = f"{tool.description}\n\n{spec.description or ''}".rstrip()
                yield spec, callee


def chosen_names(choices: list[ResponsesToolChoice], callees: dict[str, Callee]) -> set[str]:
    """A tool in a namespace may go by its own name, if no other has it."""
    by_own_name: dict[str | None, list[str]] = {}
    for name, callee in callees.items():
        by_own_name.setdefault(callee.name, []).append(name)
    names = set()
    for choice in choices:
        name = flat_name(choice.name or "", choice.namespace)
        if name not in callees:
            if choice.namespace or len(by_own_name.get(choice.name, ())) != 1:
                raise BadRequest(f"{name!r:.80} is not the name of one tool.", "tool_choice")
            (name,) = by_own_name[choice.name]
        names.add(name)
    return names


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str | None:
    """None if the arguments were cut."""
    try:
        text: str = json.loads(arguments)["input"]
        return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _as_function(tool: ResponsesTool, namespace: str | None, field: str) -> tuple[ToolSpec, Callee]:
    callee = Callee(_name(tool, field), namespace, tool.type == "custom")
    name = flat_name(callee.name, namespace)
    if not callee.is_custom:
        return ToolSpec(name, tool.description, tool.parameters, field, bool(tool.strict)), callee
    text: dict[str, str] = {"type": "string"}
    match tool.format:
        case CustomFormat("grammar", "regex", str(definition)):
            text["pattern"] = f"^(?:{definition})$"
        case CustomFormat("grammar", "lark", str(definition)):
            text["description"] = f"Text that follows this Lark grammar:\n{definition}"
        case CustomFormat("grammar"):
            raise BadRequest("A grammar needs syntax and definition.", f"{field}.format")
    schema = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    return ToolSpec(name, tool.description, schema, field, strict=True), callee


def _name(tool: ResponsesTool, field: str) -> str:
    if not tool.name:
        raise BadRequest("This field is required, beside type.", f"{field}.name")
    return tool.name
