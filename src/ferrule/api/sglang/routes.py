"""SGLang's routes that generate nothing: tokens, information and control."""

import asyncio
import time

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ferrule.api.auth import TENANT
from ferrule.api.bodies import BodyReader
from ferrule.api.catalog import Catalog
from ferrule.api.replies import json_response
from ferrule.api.sglang.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from ferrule.api.table import TEXT, Endpoint
from ferrule.engine.info import loads, model_info, server_info
from ferrule.engine.input.sampling_options import Name
from ferrule.memory.page_files import PageFiles, storage_folder
from ferrule.utils.errors import BadRequest, Unavailable

CLEAR_STORAGE = "/hicache/storage-backend/clear /clear_hicache_storage_backend"


class AbortBody(Struct):
    rid: Name | None = None
    abort_all: bool | None = None


class SglangRoutes:
    def __init__(self, catalog: Catalog, bodies: BodyReader) -> None:
        self._catalog, self._bodies, self._services = catalog, bodies, catalog.services
        self.endpoints = [
            Endpoint("user", "POST", "/tokenize /v1/tokenize", self.tokenize, TokenizeBody),
            Endpoint("user", "POST", "/detokenize /v1/detokenize", self.detokenize, DetokenizeBody),
            Endpoint("user", "GET", "/model_info /get_model_info", self.model_info),
            Endpoint("user", "GET", "/server_info /get_server_info", self.server_info),
            Endpoint("user", "GET", "/get_load", self.get_load),
            Endpoint("user", "GET", "/v1/loads", self.loads),
            Endpoint("owner", "POST", "/abort_request", self.abort, AbortBody, ()),
            Endpoint("admin", "GET POST", "/flush_cache", self.flush_cache, None, (TEXT,)),
            Endpoint("admin", "POST", CLEAR_STORAGE, self.clear_storage, None, (TEXT,)),
        ]

    async def tokenize(self, request: Request) -> Response:
        """Turn text or a conversation into token ids."""
        async with self._bodies.read(request, TokenizeBody) as (body, size):
            processor = self._catalog.find(body.model)
            reply = await tokenize(processor, body, size, request, self._bodies)
        return json_response(reply)

    async def detokenize(self, request: Request) -> Response:
        """Turn token ids into text."""
        async with self._bodies.read(request, DetokenizeBody) as (body, size):
            reply = await self._bodies.run(size, detokenize, self._catalog.find(body.model), body)
        return json_response(reply)

    async def model_info(self, request: Request) -> Response:
        """Describe the model, in SGLang's format."""
        return json_response(model_info(self._catalog.asked(request)))

    async def server_info(self, request: Request) -> Response:
        """Show the settings, the plan and the load."""
        return json_response(server_info(self._catalog.asked(request)))

    async def get_load(self, request: Request) -> Response:
        """Show each DP rank's load, for a router."""
        return json_response(loads(self._catalog.asked(request).service)["loads"])

    async def loads(self, request: Request) -> Response:
        """The same, with the totals."""
        return json_response(loads(self._catalog.asked(request).service))

    async def abort(self, request: Request) -> Response:
        """End one request, or all of them. A tenant ends only its own."""
        async with self._bodies.read(request, AbortBody) as (body, _):
            if body.rid is None and not body.abort_all:
                raise BadRequest("Give a request's id, or set abort_all.", "rid")
        for service in self._services:
            service.abort(None if body.abort_all else body.rid, request.scope[TENANT])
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

    async def clear_storage(self, request: Request) -> Response:
        """Delete the tiered cache's files, also those that other servers wrote to its folder."""
        every = (service.settings for service in self._services)
        folders = {
            storage_folder(settings) for settings in every if settings.hicache_storage_backend
        }
        if not folders:
            raise BadRequest("The server was started without --hicache-storage-backend file.")
        for folder in folders:
            try:
                await asyncio.to_thread(PageFiles(folder, 0).clear)
            except OSError as error:
                raise Unavailable(f"The files cannot be deleted: {error.strerror}.") from None
        return PlainTextResponse("Hierarchical cache storage backend cleared.\n")
