"""A chat request: its types, and how its messages and tools become a prompt."""

import hashlib
import json
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ferrule.api.openai import OpenAiBody
from ferrule.core.errors import BadRequest
from ferrule.frontend import limits
from ferrule.frontend.call import Json
from ferrule.frontend.decoding import decode_embedded
from ferrule.frontend.options import Name, TopLogprobs
from ferrule.frontend.parser import Parser


class Part(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: Name | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: Name | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: Name | None = None

    def text(self, field: str) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for index, part in enumerate(self.content):
            if part.type not in ("text", "input_text", "output_text"):
                message = f"Parts of type {part.type!r:.40} are not supported, only text."
                raise BadRequest(message, f"{field}.content[{index}]")
            if part.text is None:
                raise BadRequest("This field is required.", f"{field}.content[{index}].text")
        return "\n".join(part.text or "" for part in self.content)


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: Name | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    input_ids: list[int] | None = None

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    def compiles(self) -> bool:
        return bool(self.tools) or super().compiles()

    def callable_tools(self) -> list[Tool]:
        """The tools that the model is shown, and may call."""
        tools, characters = {}, 0
        for index, tool in enumerate(self.tools or ()):
            name, field = tool.function.name, f"tools[{index}].function"
            if name in tools:
                raise BadRequest(f"Two tools are named {name!r:.80}.", f"{field}.name")
            schema = json.dumps(tool.function.parameters or {}, ensure_ascii=False)
            characters += len(schema)
            if len(schema) > limits.MAX_TOOL_CHARACTERS or characters > limits.MAX_TOOLS_CHARACTERS:
                raise BadRequest(
                    f"A tool's schema may have {limits.MAX_TOOL_CHARACTERS} characters, "
                    f"and all of them together {limits.MAX_TOOLS_CHARACTERS}.",
                    f"{field}.parameters",
                )
            if problem := _schema_problem(schema):
                raise BadRequest(problem, f"{field}.parameters")
            tools[name] = tool
        if self.forces_a_call and not tools:
            raise BadRequest("A call cannot be required when there are no tools.", "tool_choice")
        if self.forces_a_call and (constraints := self.constraints()):
            message = f"A call cannot be required together with {constraints[0].field}."
            raise BadRequest(message, "tool_choice")
        if isinstance(self.tool_choice, Tool):
            if (name := self.tool_choice.function.name) not in tools:
                raise BadRequest(f"{name!r:.80} is not the name of any tool.", "tool_choice")
            return [tools[name]]
        return [] if self.tool_choice == "none" else list(tools.values())

    def render(self, parser: Parser, tools: list[Tool]) -> str:
        parser.need_tokenizer("messages")
        template = parser.checkpoint.template
        assert template
        variables = json.loads(parser.settings.default_chat_template_kwargs)
        if self.reasoning_effort:
            thinks = self.reasoning_effort != "none"
            variables |= {"enable_thinking": thinks, "thinking": thinks}
            variables["reasoning_effort"] = self.reasoning_effort
        variables |= self.chat_template_kwargs or {}
        knows_developer = "developer" in template.source
        short_ids = "[TOOL_CALLS]" in template.source

        def attempt(parse_arguments: bool) -> str:
            chat = [
                _for_template(m, f"messages[{i}]", knows_developer, short_ids, parse_arguments)
                for i, m in enumerate(self.messages)
            ]
            return template.render(
                chat,
                msgspec.to_builtins(tools),
                variables,
                bool(self.continue_final_message),
                self.add_generation_prompt is not False,
            )

        try:
            return attempt(parse_arguments=True)
        except BadRequest as error:
            if error.field != "messages" or not any(m.tool_calls for m in self.messages):
                raise
            return attempt(parse_arguments=False)  # DeepSeek's first templates need a string


def _for_template(
    message: Message, field: str, knows_developer: bool, short_ids: bool, parse_arguments: bool
) -> Json:
    def call_id(given: str | None) -> str | None:
        """Mistral's templates take only ids of nine letters and digits."""
        if given and short_ids and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    calls = []
    for index, call in enumerate(message.tool_calls or ()):
        arguments = call.function.arguments or {}
        if isinstance(arguments, str) and parse_arguments:
            where = f"{field}.tool_calls[{index}].function.arguments"
            arguments = decode_embedded(arguments, where)
        elif not isinstance(arguments, str) and not parse_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.function.name, "arguments": arguments}
        calls.append({"id": call_id(call.id), "type": "function", "function": function})
    return {
        "role": "system" if message.role == "developer" and not knows_developer else message.role,
        "content": message.text(field),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls or None,
        "tool_call_id": call_id(message.tool_call_id),
    }


@lru_cache(maxsize=limits.MAX_TOOLS)  # an agent sends the same tools with every turn
def _schema_problem(schema: str) -> str | None:
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    error = next(validator.iter_errors(json.loads(schema)), None)
    if not error:
        return None
    return f"This is not a valid JSON Schema at {error.json_path:.80}: {error.message:.200}."
