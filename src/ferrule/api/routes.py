"""The routes: one table, which both Starlette and /openapi.json read."""

import asyncio
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from ferrule.api.catalog import Catalog
from ferrule.api.errors import handle_error
from ferrule.api.metrics import CONTENT_TYPE, Metrics, render
from ferrule.api.openai.chat import ChatCall
from ferrule.api.openai.chat_body import ChatBody
from ferrule.api.openai.completions import CompletionBody, CompletionCall
from ferrule.api.openapi import describe_api
from ferrule.api.page import keep_polls_out_of_log, page_endpoints
from ferrule.api.replies import EventStream, json_response, while_connected
from ferrule.api.sglang.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from ferrule.api.table import EVENTS, JSON, TEXT, AuthenticatedApp, Endpoint
from ferrule.engine import limits
from ferrule.engine.info import loads, model_info, server_info
from ferrule.engine.input.call import Call
from ferrule.engine.input.decoding import decode_body
from ferrule.engine.input.native import GenerateBody, GenerateCall
from ferrule.engine.input.options import Name, Options
from ferrule.engine.input.parser import Parser
from ferrule.engine.input.types import SequenceInput
from ferrule.engine.service import Service
from ferrule.protocol.request import Request as ModelRequest
from ferrule.utils.errors import BadRequest, Overloaded, Unavailable

Body = TypeVar("Body")
Parsed = TypeVar("Parsed")

STREAMS = (JSON, EVENTS)
PROBE_TIMEOUT_S = 20
INLINE_BYTES = 8192  # a smaller body is parsed sooner than a busy machine wakes a thread


class AbortBody(Struct):
    rid: Name | None = None
    abort_all: bool | None = None


class Api:
    def __init__(self, services: list[Service], address: str) -> None:
        """`address` is the one that the port is bound to."""
        self._services, self._catalog = services, Catalog(services)
        self._metrics = [Metrics(p.service, name) for name, p in self._catalog.parsers.items()]
        self._pending_bytes = 0
        # Requests wait here for their grammars, and so never use up the threads of the others.
        self._compilers = ThreadPoolExecutor(32, "grammar")
        self._probing = asyncio.Lock()
        self.started = asyncio.Event()
        """Requests that come while the model loads wait for this."""
        self._endpoints = [
            Endpoint("user", "POST", "/v1/chat/completions", self.chat, ChatBody, STREAMS),
            Endpoint("user", "POST", "/v1/completions", self.complete, CompletionBody, STREAMS),
            Endpoint("user", "POST PUT", "/generate", self.generate, GenerateBody, STREAMS),
            Endpoint("user", "POST", "/tokenize /v1/tokenize", self.tokenize, TokenizeBody),
            Endpoint("user", "POST", "/detokenize /v1/detokenize", self.detokenize, DetokenizeBody),
            Endpoint("user", "GET", "/v1/models", self.models),
            Endpoint("user", "GET", "/v1/models/{model:path}", self.model),
            Endpoint("user", "GET", "/model_info /get_model_info", self.model_info),
            Endpoint("user", "GET", "/server_info /get_server_info", self.server_info),
            Endpoint("user", "GET", "/get_load", self.get_load),
            Endpoint("user", "GET", "/v1/loads", self.loads),
            Endpoint("admin", "POST", "/abort_request", self.abort, AbortBody, ()),
            Endpoint("admin", "GET POST", "/flush_cache", self.flush_cache, None, (TEXT,)),
            Endpoint("open", "GET", "/health", self.health, None, ()),
            Endpoint("open", "GET", "/health_generate", self.health_generate, None, ()),
            Endpoint("open", "GET", "/metrics", self.metrics, None, (TEXT,)),
            Endpoint("user", "GET", "/openapi.json", self.openapi),
        ]
        keep_polls_out_of_log()
        endpoints = [*map(self._once_started, self._endpoints), *page_endpoints()]
        self.app = AuthenticatedApp(endpoints, services[0].settings, address)

    async def chat(self, request: Request) -> Response:
        """Continue a conversation."""
        return await self._answer(request, await self._parse(request, ChatBody, ChatCall))

    async def complete(self, request: Request) -> Response:
        """Continue one prompt or a batch, in OpenAI's format."""
        call = await self._parse(request, CompletionBody, CompletionCall)
        return await self._answer(request, call)

    async def generate(self, request: Request) -> Response:
        """Continue one prompt or a batch, in SGLang's format."""
        return await self._answer(request, await self._parse(request, GenerateBody, GenerateCall))

    async def tokenize(self, request: Request) -> Response:
        """Turn text or a conversation into token ids."""
        return json_response(await self._parse(request, TokenizeBody, tokenize))

    async def detokenize(self, request: Request) -> Response:
        """Turn token ids into text."""
        return json_response(await self._parse(request, DetokenizeBody, detokenize))

    async def models(self, request: Request) -> Response:
        """List the models."""
        cards = list(map(self._catalog.card, self._catalog.parsers.values()))
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        """Describe the model of this name."""
        parser = self._catalog.find(request.path_params["model"], exactly=True)
        return json_response(self._catalog.card(parser))

    async def model_info(self, request: Request) -> Response:
        """Describe the model, in SGLang's format."""
        return json_response(model_info(self._asked(request)))

    async def server_info(self, request: Request) -> Response:
        """Show the settings, the plan and the load."""
        return json_response(server_info(self._asked(request)))

    async def get_load(self, request: Request) -> Response:
        """Show each DP rank's load, for a router."""
        return json_response(loads(self._asked(request).service)["loads"])

    async def loads(self, request: Request) -> Response:
        """The same, with the totals."""
        return json_response(loads(self._asked(request).service))

    async def abort(self, request: Request) -> Response:
        """End one request, or all of them."""
        body = await self._parse(request, AbortBody, lambda _, body: body)
        if body.rid is None and not body.abort_all:
            raise BadRequest("Give a request's id, or set abort_all.", "rid")
        for service in self._services:
            service.abort(None if body.abort_all else body.rid)
        return Response()

    async def flush_cache(self, request: Request) -> Response:
        """Forget the cached prefixes. `?timeout=` gives running requests seconds to end."""
        given = request.query_params.get("timeout", "0")
        if not given.isascii() or not given.replace(".", "", 1).isdigit():
            raise BadRequest(f"{given!r:.40} is not a number of seconds.", "timeout")
        deadline_s = time.monotonic() + float(given)
        while False in [service.flush_cache() for service in self._services]:
            if time.monotonic() >= deadline_s or await request.is_disconnected():
                raise BadRequest("The cache cannot be flushed while requests run or wait.")
            await asyncio.sleep(0.05)
        return PlainTextResponse("Cache flushed.\n")

    async def health(self, request: Request) -> Response:
        """Pass unless the engine is starting, stopping, dead or stalled. `?model=` asks of one."""
        services = (
            [self._asked(request).service] if "model" in request.query_params else self._services
        )
        if not any(service.healthy for service in services):
            raise Unavailable("The engine is starting, stopping or stalled.")
        return Response()

    async def health_generate(self, request: Request) -> Response:
        """As /health, and an idle engine must also generate a token."""
        service = self._asked(request).service
        busy = service.load.running or service.load.waiting or self._probing.locked()
        if not (busy or service.settings.sleep_after):  # A probe would keep it awake.
            probe = SequenceInput(f"health-{uuid.uuid4().hex}", ModelRequest([0], max_new_tokens=1))
            async with self._probing:
                # After a timeout, /health knows whether the engine is stalled or only busy.
                with suppress(Overloaded, TimeoutError), service.submit([probe]) as stream:
                    (delta,) = await asyncio.wait_for(stream.collect(), PROBE_TIMEOUT_S)
                    if delta.finish and delta.finish.kind == "error":
                        raise Unavailable(f"The engine cannot generate: {delta.finish.message}")
        return await self.health(request)

    async def metrics(self, request: Request) -> Response:
        """Metrics for Prometheus."""
        return Response(render(self._metrics), media_type=CONTENT_TYPE)

    async def openapi(self, request: Request) -> Response:
        """This description."""
        prefix = self._services[0].settings.fastapi_root_path
        return json_response(describe_api(self._endpoints, prefix))

    def _asked(self, request: Request) -> Parser:
        return self._catalog.find(request.query_params.get("model"))

    def _once_started(self, endpoint: Endpoint) -> Endpoint:
        async def handle(request: Request) -> Response:
            try:
                if not self.started.is_set() and not endpoint.paths.startswith("/health"):
                    await self.started.wait()
                    await self.health(request)
                return await endpoint.handler(request)
            except ClientDisconnect:
                return Response(status_code=499)  # nobody reads it
            except Exception as error:
                return await handle_error(request, error)

        return endpoint._replace(handler=handle)

    async def _parse(
        self, request: Request, kind: type[Body], parse: Callable[[Parser, Body], Parsed]
    ) -> Parsed:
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
            small = len(data) <= INLINE_BYTES
            run = asyncio.get_running_loop().run_in_executor
            body = decode_body(data, kind) if small else await run(None, decode_body, data, kind)
            parser = self._catalog.find(getattr(body, "model", None))
            if isinstance(body, Options | GenerateBody) and body.compiles():
                return await run(self._compilers, parse, parser, body)
            return parse(parser, body) if small else await run(None, parse, parser, body)
        finally:
            self._pending_bytes -= len(data)

    async def _answer(self, request: Request, call: Call) -> Response:
        service = call.parser.service
        if service.exporter and all(seq_input.bootstrap for seq_input in call.seq_inputs):
            attending = call.attend(service.exporter.rooms)
            return json_response(await while_connected(request.receive, attending))
        stream = service.submit(call.seq_inputs)
        if call.streams:
            return EventStream(call, stream)
        with stream:
            return json_response(await while_connected(request.receive, call.collect(stream)))
