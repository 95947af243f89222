"""A conversation as a client gave it, fitted to what the model's template takes."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from ferrule.text.control import Pieces
from ferrule.text.template import ChatTemplate
from ferrule.utils.errors import BadRequest

Message = dict[str, Any]


class ParsedArguments(dict[str, Any]):
    """A call's arguments, with the text that they came as, for templates that print only text."""

    text = ""


@dataclass(frozen=True)
class Conversation:
    """Messages and tools are in OpenAI's form, with text for content and objects for arguments."""

    template: ChatTemplate
    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def render(self) -> Pieces:
        chat, source = self.messages, self.template.source
        if "[TOOL_CALLS]" in source:
            chat = list(map(_with_short_ids, chat))
        attempts = [chat] if "developer" in source else []
        if not attempts or any(message["role"] == "developer" for message in chat):
            attempts.append([_as_system(message) for message in chat])
        if any(message["tool_calls"] for message in chat):  # DeepSeek's first templates need this.
            attempts += [list(map(_with_text_arguments, attempt)) for attempt in attempts]
        for attempt in attempts[:-1]:
            try:
                return self._render(attempt)
            except BadRequest:
                continue
        return self._render(attempts[-1])

    def _render(self, chat: list[Message]) -> Pieces:
        options = self.tools, self.variables, self.continue_final_message
        pieces = self.template.render(chat, *options, self.add_generation_prompt)
        if not (lost := self.template.left_out(chat, self.tools, self.variables)):
            return pieces
        others = [place for place in lost if chat[place]["role"] != "system"]
        if not others:
            folded = _folded(chat, set(lost))
            if folded and not self.template.left_out(folded, self.tools, self.variables):
                return self.template.render(folded, *options, self.add_generation_prompt)
        place = (others or lost)[0]
        raise BadRequest(
            f"The model's chat template would leave out this {chat[place]['role']} message. "
            "Send its text in another role, or start the server with --chat-template.",
            f"messages[{place}]",
        )


def _folded(chat: list[Message], places: set[int]) -> list[Message] | None:
    """Moves the text of these messages into the user's next one, or else the user's last."""
    folded: list[Message] = []
    texts: list[str] = []
    for place, message in enumerate(chat):
        if place in places:
            texts.append(message["content"])
        elif message["role"] == "user":
            folded.append(message | {"content": "\n\n".join([*texts, message["content"]])})
            texts.clear()
        else:
            folded.append(message)
    if last := next((message for message in reversed(folded) if message["role"] == "user"), None):
        last["content"] = "\n\n".join([last["content"], *texts])
    return folded if last else None


def _as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: str | None) -> str | None:
        if given and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    calls = [call | {"id": short(call["id"])} for call in message["tool_calls"] or ()]
    return message | {"tool_calls": calls or None, "tool_call_id": short(message["tool_call_id"])}


def _with_text_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        text = arguments.text if isinstance(arguments, ParsedArguments) else ""
        return function | {"arguments": text or json.dumps(arguments, ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"] or ()]
    return message | {"tool_calls": calls or None}
