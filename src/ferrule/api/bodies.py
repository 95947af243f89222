"""Reads bodies within their limits, and keeps slow work on them off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ferrule.engine import limits
from ferrule.engine.input.json_body import decode_body
from ferrule.utils.errors import Overloaded

Body = TypeVar("Body")
Value = TypeVar("Value")

INLINE_BYTES = 8192  # a smaller body is parsed sooner than a busy machine wakes a thread


class BodyReader:
    def __init__(self) -> None:
        self._pending_bytes = 0
        # Requests wait here for their grammars, and so never use up the threads of the others.
        self._compilers = ThreadPoolExecutor(32, "grammar")

    @asynccontextmanager
    async def read(self, request: Request, kind: type[Body]) -> AsyncIterator[tuple[Body, int]]:
        """The body and its size, which counts as pending during the block."""
        too_large = HTTPException(413, f"The body is larger than {limits.MAX_BODY_BYTES} bytes.")
        if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            async for piece in request.stream():
                data += piece
                self._pending_bytes += len(piece)
                if len(data) > limits.MAX_BODY_BYTES:
                    raise too_large
                if self._pending_bytes > limits.MAX_PENDING_BYTES:
                    raise Overloaded("Too many large requests are waiting to be read.")
            yield await self.run(len(data), decode_body, data, kind), len(data)
        finally:
            self._pending_bytes -= len(data)

    async def run(
        self, size: int, work: Callable[..., Value], *arguments: Any, compiles: bool = False
    ) -> Value:
        """Does work on a body of this size. `compiles` says that it may wait for a grammar."""
        if size <= INLINE_BYTES and not compiles:
            return work(*arguments)
        threads = self._compilers if compiles else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
