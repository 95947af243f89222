"""A client's call: the sequences that it asks for, and the form in which it wants their output."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from msgspec import structs

from ferrule.engine import limits
from ferrule.engine.disagg.rooms import Rooms
from ferrule.engine.disagg.routed import Routed, bootstrap_of, dp_rank_of
from ferrule.engine.input.parser import Parser, SamplingOptions
from ferrule.engine.input.types import SHUT_DOWN, Delta, SequenceInput
from ferrule.engine.output.stream import Stream
from ferrule.protocol.request import Logprobs
from ferrule.utils.errors import BadRequest, FerruleError, Unavailable

Json = dict[str, Any]
_numbers = count(1)


class Call(ABC):
    """A route's subclass parses its body into `jobs`, on any thread, and formats their Deltas."""

    def __init__(self, parser: Parser, streams: bool, body: Routed) -> None:
        self._routed, self._dp_rank = body, dp_rank_of(body, len(parser.service.dp_ranks))
        self._prompts = 0
        self.parser = parser
        self.streams = streams
        self.seq_inputs: list[SequenceInput] = []
        self._number = next(_numbers)
        self._input_items = self._token_rules = self._logprobs = 0

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json | list[Json]:
        """The reply, from one Delta for each job."""

    @abstractmethod
    def chunks(self, delta: Delta) -> list[Json]:
        """What a stream says about one Delta."""

    def add(
        self,
        sampling_options: SamplingOptions,
        prompt: list[int],
        *,
        request_id: str,
        logprobs: Logprobs | None,
        priority: int | None,
        cache_keys: tuple[str | None, str | None, str | None],
    ) -> int:
        """Add a job for each of one prompt's choices, and say how many there are."""
        request = structs.replace(
            self.parser.request(sampling_options, prompt),
            logprobs=logprobs,
            grammar=sampling_options.grammar
            and structs.replace(sampling_options.grammar, owner=self._number),
            priority=priority or 0,
            cache_salt=repr([key or "" for key in cache_keys]) if any(cache_keys) else "",
        )
        n = sampling_options.options.n or 1
        # Each sequence has its own copy of these in the executor, and its own logprobs here.
        grammar = request.grammar.source if request.grammar else ""
        self._input_items += n * (len(prompt) + len(grammar))
        self._token_rules += n * (len(request.sampling.logit_bias) + len(request.stop_token_ids))
        if logprobs:
            positions = len(prompt) - (logprobs.prompt_start or len(prompt))
            positions += min(request.max_new_tokens, limits.USUAL_OUTPUT_TOKENS)
            self._logprobs += n * positions * (1 + logprobs.top + len(logprobs.token_ids))
        for total, limit, what in (
            (len(self.seq_inputs) + n, limits.MAX_SEQUENCES, "sequences"),
            (self._input_items, limits.MAX_INPUT_ITEMS, "tokens and grammar characters"),
            (self._token_rules, limits.MAX_TOKEN_RULES, "biases and stop tokens"),
            (self._logprobs, limits.MAX_LOGPROBS, "logprobs"),
        ):
            if total > limit:
                raise BadRequest(
                    f"With n = {n}, the request comes to more than {limit} {what}. Split it up."
                )
        bootstrap = bootstrap_of(self._routed, self._prompts, self.parser.settings)
        self._prompts += 1
        for choice in range(n):
            seq_input = SequenceInput(
                request_id,
                request,
                choice,
                sampling_options.text,
                self._dp_rank,
                bootstrap,
                self.streams,
            )
            self.seq_inputs.append(seq_input)
        return n

    async def collect(self, stream: Stream) -> Json | list[Json]:
        deltas = await stream.collect()
        for delta in deltas:
            self._raise_failure(delta)
        if len(deltas) > 1 or deltas[0].scores or deltas[0].prompt_scores:  # may be long
            return await asyncio.to_thread(self.whole, deltas)
        return self.whole(deltas)

    async def attend(self, rooms: Rooms) -> Json | list[Json]:
        """A prefill server's reply to the router: it has no token, and no logprob."""
        self.seq_inputs = [
            structs.replace(seq_input, request=structs.replace(seq_input.request, logprobs=None))
            for seq_input in self.seq_inputs
        ]
        deltas = await asyncio.gather(*map(rooms.attend, self.seq_inputs))
        return self.whole([structs.replace(delta, index=n) for n, delta in enumerate(deltas)])

    async def follow(self, stream: Stream) -> AsyncIterator[list[Json]]:
        async for delta in stream:
            if delta.finish:
                self._raise_failure(delta)
            if delta.prompt_scores:
                yield await asyncio.to_thread(self.chunks, delta)
            else:
                yield self.chunks(delta)

    def token_text(self, token_id: int) -> str:
        tokenizer = self.parser.tokenizer
        return tokenizer.token_text(token_id) if tokenizer else f"token_id:{token_id}"

    def _raise_failure(self, delta: Delta) -> None:
        if delta.finish is SHUT_DOWN:
            raise Unavailable(SHUT_DOWN.message)
        if delta.finish and delta.finish.kind == "error":
            error = BadRequest if delta.finish.bad_request else FerruleError
            raise error(delta.finish.message or "")
