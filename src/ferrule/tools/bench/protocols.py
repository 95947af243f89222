"""Builds a request for each of the three generation routes, and reads their replies alike."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ferrule.config.flags import quoted
from ferrule.tools.bench.client import BenchFailed, Client

NATIVE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
ROUTES = {"sglang": NATIVE, "sglang-native": NATIVE}
ROUTES |= dict.fromkeys(("sglang-oai", "vllm", "openai"), COMPLETIONS)
ROUTES |= dict.fromkeys(("sglang-oai-chat", "vllm-chat", "openai-chat"), CHAT)
# The finish reasons of an answer that the server saw through, as servers variously spell them.
STOPPED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn")
TRUNCATED = ("length", "model_length", "max_tokens")


@dataclass(frozen=True)
class BenchRequest:
    prompt: str | list[int]
    prompt_tokens: int  # by our own count, for a server that reports none
    output_tokens: int
    stop: tuple[str, ...] = ()


class Counts(msgspec.Struct):
    """The `meta_info` of /generate, or OpenAI's `usage`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Any = None


class _ReplyMessage(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    index: int | None = None
    text: str | None = None
    delta: _ReplyMessage | None = None
    message: _ReplyMessage | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    text: str = ""
    meta_info: Counts | None = None
    choices: list[_Choice] | None = None
    usage: Counts | None = None


@dataclass(frozen=True)
class BenchPiece:
    """The text that one event adds, and the counts up to it."""

    text: str
    reasoning: str
    counts: Counts
    truncated: bool  # The answer ends here, at a limit on its tokens.


@dataclass(frozen=True)
class Protocol:
    route: str
    model: str
    stream: bool = True
    ignore_eos: bool = False
    temperature: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    one_of_several: bool = False  # Only then does /generate need the model's name.

    def body(self, request: BenchRequest) -> dict[str, Any]:
        sampling: dict[str, Any] = {"temperature": self.temperature}
        sampling |= {"ignore_eos": True} if self.ignore_eos else {}
        sampling |= {"stop": request.stop} if request.stop else {}
        body: dict[str, Any] = {"stream": self.stream}
        if self.route == NATIVE:
            body["text" if isinstance(request.prompt, str) else "input_ids"] = request.prompt
            body |= {"model": self.model} if self.one_of_several else {}
            sampling["max_new_tokens"] = request.output_tokens
            # The user's sampling_params add to ours: replacing them would drop the lengths.
            sampling |= self.extra.get("sampling_params", {})
            return body | self.extra | {"sampling_params": sampling}
        if self.route == CHAT:
            body["messages"] = [{"role": "user", "content": request.prompt}]
        else:
            body["prompt"] = request.prompt
        body |= {"stream_options": {"include_usage": True}} if self.stream else {}
        body |= {"model": self.model, "max_tokens": request.output_tokens}
        return body | sampling | self.extra


async def generate(
    client: Client, route: str, body: dict[str, Any]
) -> AsyncGenerator[BenchPiece, None]:
    """Raises BenchFailed unless the answer comes to a proper end."""
    seen = ""
    finishes: dict[int, str | None] = {}  # by choice
    async with aclosing(client.objects(route, body)) as objects:
        async for item in objects:
            try:
                chunk = msgspec.convert(item, _Chunk)
            except msgspec.ValidationError as error:
                raise BenchFailed(f"The reply of {route} has another shape ({error})") from None
            counts, reasoning = chunk.meta_info or chunk.usage or Counts(), ""
            if route == NATIVE:  # Unless the server streams increments, each text is the whole.
                text = chunk.text.removeprefix(seen)
                seen += text
                reasons: dict[int, object] = {0: counts.finish_reason}
            else:
                choice = chunk.choices[0] if chunk.choices else _Choice()
                message = choice.delta or choice.message or _ReplyMessage()
                text = choice.text or message.content or ""
                reasoning = message.reasoning_content or message.reasoning or ""
                reasons = {each.index or 0: each.finish_reason for each in chunk.choices or ()}
            ends = {index: _finish(reason) for index, reason in reasons.items()}
            finishes |= {index: end or finishes.get(index) for index, end in ends.items()}
            truncated = any(end in TRUNCATED for end in ends.values())
            yield BenchPiece(text, reasoning, counts, truncated)
    if not finishes or not all(finishes.values()):
        raise BenchFailed("The answer ended with no finish reason, so it was cut off")


def _finish(reason: object) -> str | None:
    """The name of a proper end, or None before the end. Any other reason is a failure."""
    details = reason if isinstance(reason, dict) else {"type": reason}
    name, why = details.get("type"), details.get("message")
    if not reason:
        return None
    if name in STOPPED or name in TRUNCATED:
        return str(name)
    what = "aborted the request" if name == "abort" else f"ended the answer with {quoted(name)}"
    raise BenchFailed(f"The server {what}: {why}" if why else f"The server {what}")
