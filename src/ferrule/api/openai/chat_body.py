"""A chat request: its types, and how its messages and tools become a prompt."""

import json
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ferrule.api.openai.common import OpenAiBody
from ferrule.engine import limits
from ferrule.engine.input.call import Json
from ferrule.engine.input.decoding import decode_embedded
from ferrule.engine.input.options import Name, TopLogprobs
from ferrule.engine.input.parser import Parser
from ferrule.text.conversation import Conversation, ParsedArguments
from ferrule.utils.errors import BadRequest


class ContentPart(Struct):
    type: Literal["text", "input_text", "output_text"]
    text: str


class CalledFunction(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: Name | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: Name | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    thinking: str | None = None  # Ollama's
    refusal: str | None = None  # OpenAI gives it in place of content
    tool_calls: list[ToolCall] | None = None
    tool_call_id: Name | None = None

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        return "\n".join(part.text for part in self.content)


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def shown(self) -> Json:
        """What the model is told of it."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}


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

    def conversation(self, parser: Parser, tools: list[Tool]) -> Conversation:
        parser.need_tokenizer("messages")
        assert parser.checkpoint.template
        variables = json.loads(parser.settings.default_chat_template_kwargs)
        if self.reasoning_effort:
            thinks = self.reasoning_effort != "none"
            variables |= {"enable_thinking": thinks, "thinking": thinks}
            variables["reasoning_effort"] = self.reasoning_effort
        return Conversation(
            parser.checkpoint.template,
            [_as_dict(message, f"messages[{i}]") for i, message in enumerate(self.messages)],
            [{"type": "function", "function": tool.function.shown()} for tool in tools],
            variables | (self.chat_template_kwargs or {}),
            bool(self.continue_final_message),
            self.add_generation_prompt is not False,
        )


def _as_dict(message: Message, field: str) -> Json:
    calls = []
    for index, call in enumerate(message.tool_calls or ()):
        arguments = call.function.arguments or {}
        if isinstance(text := arguments, str):
            where = f"{field}.tool_calls[{index}].function.arguments"
            if isinstance(arguments := decode_embedded(text, where), dict):
                arguments = ParsedArguments(arguments)
                arguments.text = text
        function = {"name": call.function.name, "arguments": arguments}
        calls.append({"id": call.id, "type": "function", "function": function})
    reasonings = (message.reasoning_content, message.reasoning, message.thinking)
    return {
        "role": message.role,
        "content": message.text(),
        "name": message.name,
        "reasoning_content": next((text for text in reasonings if text is not None), None),
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
    }


@lru_cache(maxsize=limits.MAX_TOOLS)  # an agent sends the same tools with every turn
def _schema_problem(schema: str) -> str | None:
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    error = next(validator.iter_errors(json.loads(schema)), None)
    if not error:
        return None
    return f"This is not a valid JSON Schema at {error.json_path:.80}: {error.message:.200}."
