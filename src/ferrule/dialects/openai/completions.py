"""/v1/completions, in and out."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, chain

from ferrule.dialects.openai.common import OpenAiBody, OpenAiDialect
from ferrule.engine.input.generate_input import GenerateInput, split_prompts
from ferrule.engine.input.json_body import Json
from ferrule.engine.input.processor import InputProcessor
from ferrule.engine.input.sampling_options import Count, TopLogprobs
from ferrule.engine.output.events import Delta, Started
from ferrule.protocol.step import TokenLogprobs


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: TopLogprobs | bool | None = None


class Completions(OpenAiDialect):
    """Continue one prompt or a batch, in OpenAI's format."""

    BODY = CompletionBody
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, processor: InputProcessor) -> None:
        super().__init__(body, processor)
        self._offsets: dict[int, int] = {}  # in each choice's text, of its next token

    def parse(self) -> list[GenerateInput]:
        body = self.body
        return self.inputs(
            split_prompts(body.prompt, "prompt")[0],
            return_logprobs=body.logprobs is not None and body.logprobs is not False,
            top_logprobs=int(body.logprobs or 0),
            logprob_start=0 if body.echo else -1,
            echo=bool(body.echo),
        )

    def choices(self, delta: Delta, started: Started | None) -> list[Json]:
        text = started.echo + delta.text if started else delta.text
        logprobs = self._logprobs_of(delta, started is not None)
        return [{"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": None}]

    def _logprobs_of(self, delta: Delta, first: bool) -> Json | None:
        request = self.seq_inputs[delta.index].request
        if not request.logprobs:
            return None
        token_ids = delta.token_ids
        chosen: Iterable[float | None] = delta.scores.chosen()
        tops: Iterable[Json | None] = map(self._top, delta.scores)
        if first and self.body.echo:
            token_ids = request.prompt[: 1 + len(delta.prompt_scores)] + token_ids
            chosen = chain([None], delta.prompt_scores.chosen(), chosen)
            tops = chain([None], map(self._top, delta.prompt_scores), tops)
        lengths, count = map(len, map(self.processor.token_text, token_ids)), len(token_ids)
        offsets = array("q", accumulate(lengths, initial=self._offsets.get(delta.index, 0)))
        self._offsets[delta.index] = offsets.pop()
        return {
            "text_offset": self.listed(offsets, count),
            "tokens": self.listed(map(self._key, token_ids), count),
            "token_logprobs": self.listed(chosen, count),
            "top_logprobs": self.listed(tops, count, 1 + request.logprobs.top),
        }

    def _top(self, score: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in score.top:
            key = self._key(token_id)  # A byte's token can spell the same as a letter's.
            top[f"token_id:{token_id}" if key in top else key] = logprob
        return top

    def _key(self, token_id: int) -> str:
        """The token's text, or OpenAI's spelling of bytes that are only part of a character."""
        text, tokenizer = self.processor.token_text(token_id), self.processor.tokenizer
        data = tokenizer.token_bytes(token_id) if tokenizer and "\ufffd" in text else None
        if data is not None and data != text.encode():
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return text
