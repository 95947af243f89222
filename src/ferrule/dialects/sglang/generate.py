"""SGLang's /generate format, in and out. HTTP and the offline Engine both speak it."""

import time
import uuid
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, field

from ferrule.dialects.base import Dialect
from ferrule.engine.input.generate_input import GenerateInput, split_prompts
from ferrule.engine.input.json_body import Json
from ferrule.engine.input.processor import InputProcessor
from ferrule.engine.input.routing import Hosts, Ports, RoomIds
from ferrule.engine.input.sampling_options import Count, Integer, Name, SamplingOptions, TopLogprobs
from ferrule.engine.output.events import Delta
from ferrule.engine.sequence import SequenceInput
from ferrule.protocol.messages import Finish
from ferrule.protocol.step import TokenLogprobs
from ferrule.utils.errors import BadRequest

Value = TypeVar("Value")
Start = Annotated[int, Meta(ge=-1, le=2**63 - 1)]


class SamplingParams(SamplingOptions, kw_only=True):
    max_tokens: Count | None = field(default=128, name="max_new_tokens")
    min_tokens: Count | None = field(default=None, name="min_new_tokens")
    seed: int | None = field(default=None, name="sampling_seed")


class GenerateBody(Struct, kw_only=True):
    """One prompt or a batch. Where a field takes a list, it has one value for each prompt."""

    model: Name | None = None
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: Start | list[Start] | None = None
    top_logprobs_num: TopLogprobs | list[TopLogprobs] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool | None = None
    rid: Name | list[Name] | None = None
    priority: Integer | None = None
    cache_salt: Name | list[Name] | None = None
    extra_key: Name | list[Name] | None = None
    routed_dp_rank: Count | None = None
    data_parallel_rank: Count | None = None
    bootstrap_host: Hosts = None
    bootstrap_port: Ports = None
    bootstrap_room: RoomIds = None


_FIELD_NAMES = {
    "sampling": "sampling_params",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "logprob_start": "logprob_start_len",
    "logprob_token_ids": "token_ids_logprob",
}


class Generate(Dialect):
    """Continue one prompt or a batch, in SGLang's format."""

    BODY = GenerateBody
    body: GenerateBody

    def __init__(self, body: GenerateBody, processor: InputProcessor) -> None:
        super().__init__(body, processor)
        self._began_s = time.perf_counter()
        self._cumulative = not processor.settings.incremental_streaming_output
        self._with_text = bool(body.return_text_in_logprobs and processor.tokenizer)
        self._so_far: dict[int, Json] = {}
        self._is_list = False

    def parse(self) -> list[GenerateInput]:
        body = self.body
        if body.text is not None and body.input_ids is None:
            prompts, is_batch = split_prompts(body.text, "text")
        elif body.input_ids is not None and body.text is None:
            prompts, is_batch = split_prompts(body.input_ids, "input_ids")
        else:
            raise BadRequest("Give either text or input_ids.", "text")

        def each(value: Value | list[Value], field: str) -> list[Value]:
            if not isinstance(value, list):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                raise BadRequest(f"Give {len(prompts)} values, not {len(value)}.", field)
            return value

        given = body.sampling_params or SamplingParams()
        params: list[SamplingParams] = each(given, "sampling_params")
        ids = body.token_ids_logprob or []
        named: list[Any] = [ids] * len(prompts)
        if any(type(value) is not int for value in ids):
            named = each(ids, "token_ids_logprob")
        wanted = each(body.return_logprob or False, "return_logprob")
        start = -1 if body.logprob_start_len is None else body.logprob_start_len
        starts = each(start, "logprob_start_len")
        tops = each(body.top_logprobs_num or 0, "top_logprobs_num")
        rids = each(body.rid or "", "rid")
        salts = each(body.cache_salt or "", "cache_salt")
        keys = each(body.extra_key or "", "extra_key")

        self._is_list = is_batch or (params[0].n or 1) > 1
        return [
            GenerateInput(
                prompt=prompt,
                sampling=params[i],
                constraints=params[i].constraints(),
                request_id=rids[i] or uuid.uuid4().hex,
                return_logprobs=wanted[i],
                top_logprobs=tops[i],
                logprob_token_ids=[named[i]] if isinstance(named[i], int) else named[i] or [],
                logprob_start=starts[i],
                priority=body.priority or 0,
                cache_salts=(salts[i], keys[i], None),
                routing=body,
                field_names=_FIELD_NAMES | {"prompt": name},
            )
            for i, (prompt, name) in enumerate(prompts)
        ]

    def render(self, deltas: list[Delta]) -> Json | list[Json]:
        replies = [self._reply(delta, None) for delta in deltas]
        return replies if self._is_list else replies[0]

    def render_chunks(self, delta: Delta) -> list[Json]:
        reply = self._reply(delta, self._so_far.pop(delta.index, None))
        if not delta.finish:
            self._so_far[delta.index] = reply
        return [reply | {"index": delta.index} if self._is_list else reply.copy()]

    def _reply(self, delta: Delta, previous: Json | None) -> Json:
        seq_input = self.seq_inputs[delta.index]
        meta: Json = {
            "id": seq_input.request_id,
            "finish_reason": delta.finish and _finish_reason(delta.finish, delta.completion_tokens),
            "prompt_tokens": delta.prompt_tokens,
            "completion_tokens": delta.completion_tokens,
            "reasoning_tokens": delta.reasoning_tokens,
            "cached_tokens": delta.cached_tokens,
            "num_retractions": delta.preemptions,
            "weight_version": "default",
        }
        if delta.finish:
            meta["e2e_latency"] = time.perf_counter() - self._began_s
        if delta.finish and (steps := delta.speculation.steps):
            meta["spec_verify_ct"], meta["spec_accept_rate"] = steps, delta.speculation.rate
            meta["spec_accept_length"] = delta.completion_tokens / steps
        reply: Json = {"text": delta.text, "output_ids": delta.token_ids, "meta_info": meta}
        columns: dict[str, list[Any]] = {}
        if seq_input.request.logprobs:
            start = seq_input.logprob_start
            scored = seq_input.request.prompt[start:] if start >= 0 and previous is None else []
            columns = self._columns("input", seq_input, scored, [None, *delta.prompt_scores])
            columns |= self._columns("output", seq_input, delta.token_ids, [*delta.scores])
            meta |= columns
        if previous and self._cumulative:
            reply["text"] = previous.get("text", "") + delta.text
            reply["output_ids"] = previous["output_ids"] + delta.token_ids
            meta |= {key: previous["meta_info"][key] + new for key, new in columns.items()}
        if not self.processor.tokenizer:
            del reply["text"]
        return reply

    def _columns(
        self,
        side: str,
        seq_input: SequenceInput,
        token_ids: list[int],
        scores: list[TokenLogprobs | None],
    ) -> dict[str, list[Any]]:
        def entry(logprob: float | None, token_id: int) -> list[Any]:
            text = self.processor.token_text(token_id) if self._with_text else None
            return [logprob, token_id, text]

        asked = seq_input.request.logprobs
        assert asked
        pairs = list(zip(token_ids, scores, strict=False))  # an abort can cut a prompt's scores
        columns: dict[str, list[Any]] = {
            f"{side}_token_logprobs": [entry(s.logprob if s else None, t) for t, s in pairs]
        }
        if asked.top:
            columns[f"{side}_top_logprobs"] = [
                [entry(logprob, t) for t, logprob in s.top] if s else None for _, s in pairs
            ]
        if asked.token_ids:
            columns[f"{side}_token_ids_logprobs"] = [
                list(map(entry, s.named, asked.token_ids)) if s else None for _, s in pairs
            ]
        return columns


def _finish_reason(finish: Finish, tokens: int) -> Json:
    if finish.kind == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.kind == "length":
        return {"type": "length", "length": tokens}
    message = finish.message or "Aborted."
    return {"type": "abort", "message": message, "status_code": None, "err_type": None}
