"""What OpenAI's two generation routes share: common options, the envelope, and usage."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import Struct

from ferrule.engine.disagg.routed import Hosts, Ports, RoomIds
from ferrule.engine.input.call import Call, Json
from ferrule.engine.input.options import Constraint, Count, Integer, Name, Options
from ferrule.engine.input.parser import Parser, SamplingOptions
from ferrule.engine.input.types import Delta
from ferrule.protocol.request import Logprobs
from ferrule.utils.errors import BadRequest


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    """The schema is enforced, strict or not. The model is shown none of this."""

    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None
    schema: dict[str, Any] | None = None  # with json_object, as llama.cpp takes it


class OpenAiBody(Options, kw_only=True):
    model: Name | None = None
    max_completion_tokens: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    rid: Name | None = None
    priority: Integer | None = None
    cache_salt: Name | None = None
    extra_key: Name | None = None
    prompt_cache_key: Name | None = None  # the only one of the three that any router forwards
    routed_dp_rank: Count | None = None
    data_parallel_rank: Count | None = None
    bootstrap_host: Hosts = None
    bootstrap_port: Ports = None
    bootstrap_room: RoomIds = None

    def output_limit(self) -> tuple[int | None, str]:
        if self.max_completion_tokens is None:
            return super().output_limit()
        return self.max_completion_tokens, "max_completion_tokens"

    def constraints(self) -> list[Constraint]:
        constraints = super().constraints()
        match self.response_format:
            case ResponseFormat("json_object", None, None, None, schema):
                schema = {"type": "object"} | (schema or {})
                constraints.append(Constraint("response_format", "json_schema", schema))
            case ResponseFormat("json_schema", NamedSchema(dict(schema)), None, None, None):
                constraints.append(Constraint("response_format", "json_schema", schema))
            case ResponseFormat("json_schema", None | NamedSchema(None)):
                raise BadRequest("This field is required.", "response_format.json_schema.schema")
            case ResponseFormat("structural_tag", None, structures, triggers, None):
                tag = {"structures": structures, "triggers": triggers}
                constraints.append(Constraint("response_format", "structural_tag", tag))
            case None | ResponseFormat("text", None, None, None, None):
                pass
            case ResponseFormat(kind):
                raise BadRequest(f"Some of its fields do not go with {kind}.", "response_format")
        return constraints


class OpenAiCall(Call):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, parser: Parser, body: OpenAiBody) -> None:
        super().__init__(parser, bool(body.stream), body)
        self._body = body
        self._usage = body.stream_options or StreamOptions()
        self._envelope: Json = {
            "id": body.rid or self.ID_PREFIX + uuid.uuid4().hex,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": body.model or parser.model_name,
        }
        self._begun: set[int] = set()
        self._ended: list[Delta] = []

    @abstractmethod
    def choices(self, delta: Delta, first: bool) -> list[Json]:
        """One choice for each chunk, or just one for a whole reply. The last takes the finish."""

    def add_prompt(
        self, sampling_options: SamplingOptions, prompt: list[int], logprobs: Logprobs | None
    ) -> int:
        return self.add(
            sampling_options,
            prompt,
            request_id=self._envelope["id"],
            logprobs=logprobs,
            priority=self._body.priority,
            cache_keys=(self._body.cache_salt, self._body.extra_key, self._body.prompt_cache_key),
        )

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [choice for delta in deltas for choice in self._finished(delta, True)]
        return self._envelope | {"choices": choices, "usage": self.usage(deltas)}

    def chunks(self, delta: Delta) -> list[Json]:
        choices = self._finished(delta, delta.index not in self._begun)
        self._begun.add(delta.index)
        chunks = []
        for choice in choices:
            chunk = self._envelope.copy()
            chunk["choices"] = [choice]
            if self._usage.continuous_usage_stats:
                chunk["usage"] = self.usage([delta], alone=True)
            chunks.append(chunk)
        if delta.finish:
            self._ended.append(delta)
            if self._usage.include_usage and len(self._ended) == len(self.seq_inputs):
                chunks.append(self._envelope | {"choices": [], "usage": self.usage(self._ended)})
        return chunks

    def usage(self, deltas: Iterable[Delta], alone: bool = False) -> Json:
        prompt = cached = completion = reasoning = 0
        for delta in deltas:
            completion += delta.completion_tokens
            reasoning += delta.reasoning_tokens
            if (
                alone or self.seq_inputs[delta.index].choice == 0
            ):  # a prompt counts once, whatever `n`
                prompt += delta.prompt_tokens
                cached += delta.cached_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "reasoning_tokens": reasoning,  # where SGLang puts it, and then where OpenAI does
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _finished(self, delta: Delta, first: bool) -> list[Json]:
        choices = self.choices(delta, first)
        if delta.finish:
            choices[-1]["finish_reason"] = choices[-1]["finish_reason"] or delta.finish.kind
            choices[-1]["matched_stop"] = delta.finish.matched
        if self._body.return_token_ids:
            choices[-1]["token_ids"] = delta.token_ids
            if first:
                choices[0]["prompt_token_ids"] = self.seq_inputs[delta.index].request.prompt
        return choices
