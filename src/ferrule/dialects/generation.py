"""One body's path, in any dialect: parse, InputProcessor, Service, OutputProcessor, render."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ferrule.dialects.base import Dialect
from ferrule.engine.disagg.rooms import Rooms
from ferrule.engine.input.json_body import Json
from ferrule.engine.output.events import Delta
from ferrule.engine.output.processor import OutputProcessor
from ferrule.engine.output.stream import Stream
from ferrule.engine.sequence import SequenceInput
from ferrule.utils.errors import BadRequest, FerruleError, Unavailable


class Generation:
    """Make it and `prepare` it on any thread. The rest belongs on the Service's event loop."""

    def __init__(self, dialect: Dialect, tenant: str = "") -> None:
        self.dialect = dialect
        self.service = dialect.processor.service
        self._inputs = dialect.parse()
        for one in self._inputs:
            one.tenant = tenant
        self._outputs: list[OutputProcessor] = []
        self.compiles = any(one.compiles for one in self._inputs)
        """Whether `prepare` may have to wait for a grammar or a schema to be checked."""

    @property
    def seq_inputs(self) -> list[SequenceInput]:
        return self.dialect.seq_inputs

    def prepare(self) -> None:
        """Renders, tokenizes and checks the inputs. Raises BadRequest."""
        self.dialect.seq_inputs = self.dialect.processor.process(self._inputs, self.dialect.streams)
        self._inputs, self._outputs = [], list(map(OutputProcessor, self.seq_inputs))

    def submit(self) -> Stream:
        return self.service.submit(self.seq_inputs)

    async def collect(self, stream: Stream) -> Json | list[Json]:
        deltas = await stream.collect()
        for delta in deltas:
            _raise_failure(delta)
        if len(deltas) > 1 or deltas[0].scores or deltas[0].prompt_scores:  # may be long
            return await asyncio.to_thread(self.whole, deltas)
        return self.whole(deltas)

    async def attend(self, rooms: Rooms) -> Json | list[Json]:
        """A prefill server's reply to the router: it has no token, and no logprob."""
        self.dialect.seq_inputs = [
            replace(seq_input, request=replace(seq_input.request, logprobs=None))
            for seq_input in self.seq_inputs
        ]
        deltas = await asyncio.gather(*map(rooms.attend, self.seq_inputs))
        return self.whole([replace(delta, index=n) for n, delta in enumerate(deltas)])

    async def follow(self, stream: Stream) -> AsyncIterator[list[Json]]:
        async for delta in stream:
            if delta.finish:
                _raise_failure(delta)
            if delta.prompt_scores:
                yield await asyncio.to_thread(self.chunks, delta)
            else:
                yield self.chunks(delta)

    def whole(self, deltas: list[Delta]) -> Json | list[Json]:
        return self.dialect.render([self._outputs[delta.index].process(delta) for delta in deltas])

    def chunks(self, delta: Delta) -> list[Json]:
        return self.dialect.render_chunks(self._outputs[delta.index].process(delta))


def _raise_failure(delta: Delta) -> None:
    if delta.finish and delta.finish.unavailable:
        raise Unavailable(delta.finish.message)
    if delta.finish and delta.finish.kind == "error":
        error = BadRequest if delta.finish.bad_request else FerruleError
        raise error(delta.finish.message or "")
