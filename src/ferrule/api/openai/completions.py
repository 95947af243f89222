"""/v1/completions, in and out."""

from itertools import accumulate

from ferrule.api.openai.common import OpenAiBody, OpenAiCall
from ferrule.engine.input.call import Json
from ferrule.engine.input.options import Count, TopLogprobs
from ferrule.engine.input.parser import Parser, split_prompts
from ferrule.engine.input.types import Delta
from ferrule.protocol.request import Logprobs
from ferrule.protocol.step import TokenLogprobs


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: TopLogprobs | bool | None = None


class CompletionCall(OpenAiCall):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, parser: Parser, body: CompletionBody) -> None:
        super().__init__(parser, body)
        self._echo = bool(body.echo)
        self._echoes: list[str] = []  # for each job, the text that comes before its output
        sampling_options = parser.sampling_options(body)
        for value, field in split_prompts(body.prompt, "prompt")[0]:
            prompt = parser.prompt(value, field, body)
            logprobs = None
            if body.logprobs is not None and body.logprobs is not False:
                scores_prompt = self._echo and len(prompt) > 1
                logprobs = Logprobs(int(body.logprobs), (), 1 if scores_prompt else None)
            echo = ""
            if self._echo:
                echo = value if isinstance(value, str) else ""
                if not echo or parser.settings.allow_auto_truncate:
                    echo = parser.decode(prompt, "echo", sampling_options.text.skip_special_tokens)
            self._echoes += [echo] * self.add_prompt(sampling_options, prompt, logprobs)
        self._offsets = [0] * len(self.seq_inputs)

    def choices(self, delta: Delta, first: bool) -> list[Json]:
        text = self._echoes[delta.index] + delta.text if first else delta.text
        logprobs = self._logprobs_of(delta, first)
        return [{"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": None}]

    def _logprobs_of(self, delta: Delta, first: bool) -> Json | None:
        request = self.seq_inputs[delta.index].request
        if not request.logprobs:
            return None
        token_ids = delta.token_ids
        scores: list[TokenLogprobs | None] = [*delta.scores]
        if first and self._echo:
            token_ids = request.prompt[: 1 + len(delta.prompt_scores)] + token_ids
            scores = [None, *delta.prompt_scores, *scores]
        lengths = (len(self.token_text(token_id)) for token_id in token_ids)
        *offsets, end = accumulate(lengths, initial=self._offsets[delta.index])
        self._offsets[delta.index] = end
        return {
            "text_offset": offsets,
            "tokens": list(map(self._key, token_ids)),
            "token_logprobs": [score.logprob if score else None for score in scores],
            "top_logprobs": [self._top(score) if score else None for score in scores],
        }

    def _top(self, score: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in score.top:
            key = self._key(token_id)  # A byte's token can spell the same as a letter's.
            top[f"token_id:{token_id}" if key in top else key] = logprob
        return top

    def _key(self, token_id: int) -> str:
        """The token's text, or OpenAI's spelling of bytes that are only part of a character."""
        text, tokenizer = self.token_text(token_id), self.parser.tokenizer
        if (
            tokenizer
            and "\ufffd" in text
            and (data := tokenizer.token_bytes(token_id)) != text.encode()
        ):
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return text
