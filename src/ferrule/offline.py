"""The offline Engine: /generate as a Python call, with no HTTP server."""

import asyncio
import atexit
import os
import threading
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import msgspec

from ferrule.config import logs
from ferrule.config.lora import AdapterSpec
from ferrule.config.options import settings_from
from ferrule.dialects.base import Dialect
from ferrule.dialects.generation import Generation
from ferrule.dialects.pooling.embeddings import RawVectors
from ferrule.dialects.pooling.scores import LabelScores, RerankPairs
from ferrule.dialects.sglang.generate import Generate
from ferrule.engine.adapters import AdapterRegistry
from ferrule.engine.info import adapters_info, model_info, server_info
from ferrule.engine.input.json_body import Json, convert_body
from ferrule.engine.input.processor import InputProcessor
from ferrule.engine.output.stream import Stream
from ferrule.engine.pending import PendingCall
from ferrule.engine.service import Service
from ferrule.utils.errors import BadRequest, Unavailable

Value = TypeVar("Value")


class ScoreResult(NamedTuple):
    scores: list[list[float]]  # a row for each item, and a column for each label
    prompt_tokens: int


class Engine:
    """A loaded model. Keywords are the server's flags, with underscores for dashes.

    Any thread and any event loop may call it. The Service runs on a thread of its own.
    A forked child lacks that thread, so its calls raise Unavailable.
    """

    def __init__(self, model_path: object = None, **options: object) -> None:
        named = {} if model_path is None else {"model_path": model_path}
        settings = settings_from({"log_level": "error"} | named | options)
        logs.configure(settings)
        self._pid = os.getpid()
        self._service = Service(settings)
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()  # no work is handed to the loop once `_open` is false
        self._open = True
        self._thread = threading.Thread(target=self._run_loop, name="ferrule", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)
        try:
            self._processor = InputProcessor(self._service)
            self._wait(self._service.start())
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any
    ) -> Any:
        """/generate's reply: a dict, a list for a batch, or an iterator with `stream=True`."""
        generation = self._parse(prompt, sampling_params, input_ids, options)
        if generation.compiles:
            self._wait(self._check(generation))
        if generation.dialect.streams:
            return self._iterate(generation)
        return self._wait(self._collect(generation))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any
    ) -> Any:
        """As `generate`, but a stream is an async iterator."""
        self._refuse_if_forked()
        arguments = prompt, sampling_params, input_ids, options
        generation = await asyncio.to_thread(self._parse, *arguments)
        if generation.compiles:
            await self._wait_async(self._check(generation))
        if generation.dialect.streams:
            return self._iterate_async(generation)
        return await self._wait_async(self._collect(generation))

    def encode(self, prompt: Any = None, **options: Any) -> Any:
        """/encode's reply: a dict with the `embedding`, or a list of them for a batch."""
        return self._answer(RawVectors, {"text": prompt} | options)

    async def async_encode(self, prompt: Any = None, **options: Any) -> Any:
        return await self._answer_async(RawVectors, {"text": prompt} | options)

    def rerank(self, prompt: Any, **options: Any) -> Any:
        """For each (query, document) pair, in order, a dict with its score as the `embedding`."""
        return self._answer(RerankPairs, {"prompt": prompt} | options)

    async def async_rerank(self, prompt: Any, **options: Any) -> Any:
        return await self._answer_async(RerankPairs, {"prompt": prompt} | options)

    def score(
        self, query: Any = None, items: Any = None, label_token_ids: Any = None, **options: Any
    ) -> ScoreResult:
        """As /v1/score: each label's probability of coming next, after the query and each item."""
        body = {"query": query, "items": items, "label_token_ids": label_token_ids}
        return _score_result(self._answer(LabelScores, body | options))

    async def async_score(
        self, query: Any = None, items: Any = None, label_token_ids: Any = None, **options: Any
    ) -> ScoreResult:
        body = {"query": query, "items": items, "label_token_ids": label_token_ids}
        return _score_result(await self._answer_async(LabelScores, body | options))

    def flush_cache(self) -> bool:
        """Forget the cached prefixes. Refused, with False, while requests run or wait."""
        return self._wait(_called(self._service.flush_cache))

    def load_lora_adapter(self, lora_name: str, lora_path: object, pinned: bool = False) -> Json:
        """From a folder or the hub. Gives /load_lora_adapter's reply, or raises BadRequest."""
        spec = AdapterSpec(str(lora_name), str(lora_path), bool(pinned))
        return self._wait(self._change_adapters(lambda adapters: adapters.load(spec)))

    def unload_lora_adapter(self, lora_name: str) -> Json:
        """Waits for the adapter's requests to end."""
        return self._wait(self._change_adapters(lambda adapters: adapters.unload(lora_name)))

    def get_model_info(self) -> dict[str, Any]:
        return model_info(self._processor)

    def get_server_info(self) -> dict[str, Any]:
        return self._wait(_called(lambda: server_info(self._processor)))

    def shutdown(self) -> None:
        """End the worker. Calls that still run raise Unavailable. Safe to repeat."""
        if os.getpid() != self._pid:  # The worker is the parent's.
            return
        with self._lock:
            if self._open:
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._open = False
        atexit.unregister(self.shutdown)
        self._thread.join()

    def _refuse_if_forked(self) -> None:
        """Call before taking any lock: a thread that held it at the fork is gone."""
        if os.getpid() != self._pid:
            raise Unavailable(
                f"This Engine belongs to process {self._pid}, and cannot be used after a fork. "
                "Make an Engine in this process, or call a server."
            )

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._service.shutdown()
        # That ended every sequence, so each call that still waits can finish.
        if waiting := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(waiting))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def _parse(self, text: Any, sampling_params: Any, input_ids: Any, rest: Json) -> Generation:
        if "text" in rest:
            raise BadRequest("There is no such option. Pass the text as `prompt`.", "text")
        body = {"text": text, "sampling_params": sampling_params, "input_ids": input_ids} | rest
        if "image_data" in body:
            body["image_data"] = _as_sources(body["image_data"])
        return self._prepare(Generate, body)

    def _prepare(self, dialect: type[Dialect], body: Json) -> Generation:
        self._refuse_if_forked()
        plain = {field: _plain(value, field) for field, value in body.items()}
        generation = Generation(dialect(convert_body(plain, dialect.BODY), self._processor))
        if generation.has_images:
            self._wait(self._load_images(generation))
        generation.prepare()
        return generation

    async def _load_images(self, generation: Generation) -> None:
        with self._service.account.for_images("") as reservation:
            await generation.load_images(reservation)

    def _answer(self, dialect: type[Dialect], body: Json) -> Any:
        return self._wait(self._collect(self._prepare(dialect, body)))

    async def _answer_async(self, dialect: type[Dialect], body: Json) -> Any:
        self._refuse_if_forked()
        generation = await asyncio.to_thread(self._prepare, dialect, body)
        return await self._wait_async(self._collect(generation))

    async def _change_adapters(self, change: Callable[[AdapterRegistry], Awaitable[None]]) -> Json:
        await change(self._service.adapters)
        return adapters_info(self._service.adapters)

    async def _check(self, generation: Generation) -> None:
        with PendingCall([self._service.pending]) as call:
            await generation.check(call)

    async def _collect(self, generation: Generation) -> Json | list[Json]:
        with generation.submit() as stream:
            return await generation.collect(stream)

    def _iterate(self, generation: Generation) -> Iterator[Json]:
        with _ChunkIterator(self._loop, generation) as reader:
            while chunks := self._wait(reader.read()):
                yield from chunks

    async def _iterate_async(self, generation: Generation) -> AsyncIterator[Json]:
        with _ChunkIterator(self._loop, generation) as reader:
            while chunks := await self._wait_async(reader.read()):
                for chunk in chunks:
                    yield chunk

    def _schedule(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        try:
            self._refuse_if_forked()
            with self._lock:
                if self._open:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
            raise Unavailable("The engine has been shut down.")
        except Unavailable:
            work.close()
            raise

    def _wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = self._schedule(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the request

    async def _wait_async(self, work: Coroutine[Any, Any, Value]) -> Value:
        return await asyncio.wrap_future(self._schedule(work))


class _ChunkIterator:
    """Reads one stream on the Engine's loop. Leaving its block aborts what still runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop, generation: Generation) -> None:
        self._loop = loop
        self._generation = generation
        self._stream: Stream | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # No lock: the garbage collector can run this on any thread, at any time.
        with suppress(RuntimeError):  # the loop is closed, so nothing runs
            self._loop.call_soon_threadsafe(self._close)

    async def read(self) -> list[Json]:
        if not self._stream:
            self._stream = self._generation.submit()
            self._chunks = self._generation.follow(self._stream)
        return await anext(self._chunks, [])

    def _close(self) -> None:
        if self._stream:
            self._stream.close()


def _score_result(reply: Json) -> ScoreResult:
    return ScoreResult(reply["scores"], reply["usage"]["prompt_tokens"])


async def _called(function: Callable[[], Value]) -> Value:
    return function()


def _as_sources(value: object, depth: int = 0) -> object:
    """Bytes, a Path and a Pillow image come from the caller's own code, and become data.

    A string may be a user's, so it is read as the server would read it.
    """
    if isinstance(value, list | tuple) and depth < 2:
        return [_as_sources(item, depth + 1) for item in value]
    if isinstance(value, Path):
        try:
            value = value.read_bytes()
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            raise BadRequest(message, "image_data") from None
    elif hasattr(value, "getbands"):  # a Pillow image, told without importing Pillow
        from ferrule.images.pixels import as_file

        value = as_file(cast(Any, value), "image_data")
    if isinstance(value, bytes | bytearray | memoryview):
        return f"data:;base64,{b64encode(value).decode()}"
    return value


def _plain(value: object, field: str) -> object:
    """A copy as JSON would give it: arrays and tensors become lists, and keys become strings."""

    def from_array(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"JSON has no {type(array).__name__}")
        return array.tolist()

    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=from_array)
    except (TypeError, RecursionError) as error:
        raise BadRequest(f"The value is not plain data: {error}.", field) from None
