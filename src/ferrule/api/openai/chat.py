"""/v1/chat/completions: the call, and its replies as messages or as deltas."""

import uuid

from ferrule.api.openai.chat_body import ChatBody
from ferrule.api.openai.common import OpenAiCall
from ferrule.engine.input.call import Json
from ferrule.engine.input.parser import Parser
from ferrule.engine.input.types import Delta
from ferrule.protocol.request import Logprobs
from ferrule.text.parsers import ReplyFormat, ReplyParser
from ferrule.utils.errors import BadRequest


class ChatCall(OpenAiCall):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, parser: Parser, body: ChatBody) -> None:
        super().__init__(parser, body)
        if body.top_logprobs and not body.logprobs:
            raise BadRequest("This needs logprobs to be true.", "top_logprobs")
        self._tokenizer = parser.need_tokenizer("messages")
        tools = body.callable_tools()
        if body.input_ids is None:
            prompt, text = parser.chat_prompt(body.conversation(parser, tools), body)
        else:
            prompt = parser.prompt(body.input_ids, "input_ids", body)
            text = self._tokenizer.decode(prompt, skip_special_tokens=False)
        assert parser.formats
        reply = parser.formats.reply_format(
            text,
            tools={tool.function.name: tool.function.parameters for tool in tools},
            forced=body.forces_a_call,
            parallel=body.parallel_tool_calls is not False,
            grammar=parser.grammar(body),
            continued=body.messages[-1].text() if body.continue_final_message else None,
            separate_reasoning=body.separate_reasoning is not False,
        )
        logprobs = Logprobs(body.top_logprobs or 0) if body.logprobs else None
        n = self.add_prompt(parser.sampling_options(body, reply), prompt, logprobs)
        self._readers = [_Reader(reply, body.stream_reasoning is not False) for _ in range(n)]

    def choices(self, delta: Delta, first: bool) -> list[Json]:
        reader = self._readers[delta.index]
        said = reader.read(delta.text, last=delta.finish is not None)
        logprobs = None
        if self.seq_inputs[delta.index].request.logprobs:
            logprobs = {"content": self._logprobs_of(delta)}
        stopped = delta.finish and delta.finish.kind == "stop"
        reason = "tool_calls" if stopped and reader.calls and not reader.cut_off else None
        if not self.streams:
            content = None if reader.calls else ""
            message = {"content": content, "reasoning_content": None, "tool_calls": None} | said
            return [_choice(delta, "message", {"role": "assistant"} | message, logprobs, reason)]
        # The role waits for the first token, so that it cannot pass for one.
        choices = [_choice(delta, "delta", {"role": "assistant", "content": ""})] if first else []
        if said or logprobs or not delta.finish:
            choices.append(_choice(delta, "delta", said or {"content": ""}, logprobs))
        if delta.finish:
            choices.append(_choice(delta, "delta", {}, None, reason))
        return choices

    def _logprobs_of(self, delta: Delta) -> list[Json]:
        def entry(token_id: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token_id)
            return {"token": data.decode(errors="replace"), "bytes": [*data], "logprob": logprob}

        return [
            entry(token_id, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
            for token_id, score in zip(delta.token_ids, delta.scores, strict=True)
        ]


class _Reader:
    """Sorts one choice's text into the fields of a message."""

    def __init__(self, reply: ReplyFormat, stream_reasoning: bool) -> None:
        has_markup = reply.tool_format or reply.thinking != "off"
        self._parser = ReplyParser(reply) if has_markup else None
        self._stream_reasoning = stream_reasoning
        self._reasoning: list[str] = []
        self.calls, self.cut_off = 0, False

    def read(self, text: str, last: bool) -> Json:
        """The fields that this text adds to."""
        if not self._parser:
            return {"content": text} if text else {}
        said: Json = {}
        calls: dict[int, Json] = {}
        for kind, piece, index in self._parser.push(text) + (self._parser.flush() if last else []):
            if kind == "reasoning":
                self._reasoning.append(piece)
            elif kind == "content":
                said["content"] = said.get("content", "") + piece
            elif kind == "name":
                calls[index] = {
                    "index": index,
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": {"name": piece, "arguments": ""},
                }
            else:
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += piece
        if calls:
            said["tool_calls"] = list(calls.values())
        if self._reasoning and (self._stream_reasoning or said or last):
            said["reasoning_content"] = "".join(self._reasoning)
            self._reasoning.clear()
        self.calls, self.cut_off = self._parser.calls, self._parser.cut_off
        return said


def _choice(
    delta: Delta, key: str, said: Json, logprobs: Json | None = None, reason: str | None = None
) -> Json:
    return {"index": delta.index, key: said, "logprobs": logprobs, "finish_reason": reason}
