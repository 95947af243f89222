"""Checks a chat's tools, and makes the Conversation that the model's template renders."""

import json
from functools import lru_cache

from ferrule.engine import limits
from ferrule.engine.input.generate_input import ChatPrompt, ToolSpec
from ferrule.engine.input.json_body import Json, decode_embedded
from ferrule.engine.input.sampling_options import Constraint
from ferrule.text.conversation import Conversation, Message, ParsedArguments
from ferrule.text.template import ChatTemplate
from ferrule.utils.errors import BadRequest


def callable_tools(chat: ChatPrompt, constraints: list[Constraint]) -> list[ToolSpec]:
    """The tools that the model is shown, and may call."""
    tools, characters = {}, 0
    for tool in chat.tools:
        if tool.name in tools:
            raise BadRequest(f"Two tools are named {tool.name!r:.80}.", f"{tool.field}.name")
        schema = json.dumps(tool.parameters or {}, ensure_ascii=False)
        characters += len(schema)
        if len(schema) > limits.MAX_TOOL_CHARACTERS or characters > limits.MAX_TOOLS_CHARACTERS:
            raise BadRequest(
                f"A tool's schema may have {limits.MAX_TOOL_CHARACTERS} characters, "
                f"and all of them together {limits.MAX_TOOLS_CHARACTERS}.",
                f"{tool.field}.{tool.schema_key}",
            )
        if problem := _schema_problem(schema):
            raise BadRequest(problem, f"{tool.field}.{tool.schema_key}")
        tools[tool.name] = tool
    if chat.tool_choice == "required" and not tools:
        raise BadRequest("A call cannot be required when there are no tools.", "tool_choice")
    if chat.tool_choice == "required" and constraints:
        message = f"A call cannot be required together with {constraints[0].field}."
        raise BadRequest(message, "tool_choice")
    if (name := chat.required_tool) is not None:
        if name not in tools:
            raise BadRequest(f"{name!r:.80} is not the name of any tool.", "tool_choice")
        return [tools[name]]
    return [] if chat.tool_choice == "none" else list(tools.values())


def conversation_of(
    chat: ChatPrompt, tools: list[ToolSpec], template: ChatTemplate, default_kwargs: str
) -> Conversation:
    variables = json.loads(default_kwargs)
    if chat.reasoning_effort:
        thinks = chat.reasoning_effort != "none"
        variables |= {"enable_thinking": thinks, "thinking": thinks}
        variables["reasoning_effort"] = chat.reasoning_effort
    return Conversation(
        template,
        [_with_parsed_arguments(m, f"messages[{i}]") for i, m in enumerate(chat.messages)],
        list(map(_for_template, tools)),
        variables | chat.template_kwargs,
        chat.continue_final_message,
        chat.add_generation_prompt,
    )


def _for_template(tool: ToolSpec) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def _with_parsed_arguments(message: Message, field: str) -> Message:
    calls = []
    for index, call in enumerate(message["tool_calls"] or ()):
        arguments = call["function"]["arguments"] or {}
        if isinstance(text := arguments, str):
            where = f"{field}.tool_calls[{index}].function.arguments"
            if isinstance(arguments := decode_embedded(text, where), dict):
                arguments = ParsedArguments(arguments)
                arguments.text = text
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls or None}


@lru_cache(maxsize=limits.MAX_TOOLS)  # an agent sends the same tools with every turn
def _schema_problem(schema: str) -> str | None:
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    error = next(validator.iter_errors(json.loads(schema)), None)
    if not error:
        return None
    return f"This is not a valid JSON Schema at {error.json_path:.80}: {error.message:.200}."
