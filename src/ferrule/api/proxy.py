"""Passes the requests that AuthMiddleware admits on to sglang-router, and its replies back."""

import asyncio
import random
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from ferrule.api.bodies import INLINE_BYTES
from ferrule.api.errors import ErrorResponse
from ferrule.api.replies import while_connected
from ferrule.engine import limits
from ferrule.engine.input.carried_fields import carry_fields

# These are about one connection, or about the site that AuthMiddleware has checked.
_OWN_HEADERS = (
    *("connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "date"),
    *("host", "origin", "sec-fetch-", "access-control-", "vary"),
)


def client_session() -> aiohttp.ClientSession:
    """It adds nothing to a request, and leaves limits and deadlines to the router."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        auto_decompress=False,
    )


class Upstream:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        key: str | None = None,
        passes_callers_key: bool = False,
    ) -> None:
        """A `key` is sent in place of the caller's, or before it.

        The router checks the first key and passes on both. A server with tenants reads the last.
        """
        self.session, self.url = session, url
        self.credentials = [("authorization", f"Bearer {key}")] if key else []
        self.passes_callers_key = passes_callers_key or not key
        self._under_way: Counter[str] = Counter()  # by server, of `pass_by`

    async def forward(self, request: Request) -> Response:
        with suppress(ClientDisconnect):
            body = await _read(request)
            carry = partial(carry_fields, request.scope["path"], body)
            data = carry() if len(body) <= INLINE_BYTES else await asyncio.to_thread(carry)
            return _Relay(self, request, data)
        return Response(status_code=499)  # nobody reads it

    async def pass_by(self, request: Request) -> Response:
        """Straight to the least busy server: the router lacks some routes, and drops fields."""
        with suppress(ClientDisconnect):
            body, workers = await _read(request), await self._workers()
            able = [w for w in workers if w["is_healthy"] and w["worker_type"] != "prefill"]
            if not able:
                return ErrorResponse(503, "No server is healthy.")
            if len({worker["model_id"] for worker in able}) > 1:
                able = await asyncio.to_thread(_with_model, able, body) or able
            urls = random.sample(list(map(_url_of, able)), len(able))  # so that ties spread
            url = min(urls, key=self._under_way.__getitem__)
            return _Relay(Upstream(self.session, url), request, body, self._counting(url))
        return Response(status_code=499)

    async def flush_cache(self, request: Request) -> Response:
        """With the caller's key: the router would send the servers its --api-key."""
        statuses = await self._call_servers(request, "/flush_cache", b"")
        if failed := [url for url, status in statuses.items() if status != 200]:
            return ErrorResponse(502, f"These servers kept their cache: {', '.join(failed)}.")
        return JSONResponse({"status": "success", "workers_flushed": len(statuses)})

    async def abort(self, request: Request) -> Response:
        """The router lacks this route, and any server may have the request."""
        with suppress(ClientDisconnect):
            statuses = await self._call_servers(request, "/abort_request", await _read(request))
            if 400 in statuses.values():
                return ErrorResponse(400, "Give a request's id as rid, or set abort_all.", "rid")
            if failed := [url for url, status in statuses.items() if status != 200]:
                return ErrorResponse(502, f"These servers aborted nothing: {', '.join(failed)}.")
            return Response()
        return Response(status_code=499)

    async def _call_servers(
        self, request: Request, path: str, body: bytes
    ) -> dict[str, int | None]:
        """Posts to every server, with the caller's key. None is the status of one that is down."""
        urls = sorted(set(map(_url_of, await self._workers())))
        headers = [("authorization", key) for key in request.headers.getlist("authorization")]

        async def call(url: str) -> int | None:
            with suppress(aiohttp.ClientError):
                async with self.session.post(url + path, headers=headers, data=body) as reply:
                    return reply.status
            return None

        return dict(zip(urls, await asyncio.gather(*map(call, urls)), strict=True))

    async def _workers(self) -> list[dict[str, Any]]:
        async with self.session.get(f"{self.url}/workers", headers=self.credentials) as reply:
            return list((await reply.json())["workers"])

    @contextmanager
    def _counting(self, url: str) -> Iterator[None]:
        self._under_way[url] += 1
        try:
            yield
        finally:
            self._under_way[url] -= 1


class _NamedModel(msgspec.Struct):
    model: str = ""


def _with_model(workers: list[dict[str, Any]], body: bytes) -> list[dict[str, Any]]:
    """A server of one model answers to any name, and would give another model's vectors."""
    try:
        name = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=_NamedModel).model
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return []
    return [worker for worker in workers if f"{name}:".startswith(f"{worker['model_id']}:")]


def _url_of(worker: dict[str, Any]) -> str:
    """With --dp-aware, each rank of a server is listed, as URL@RANK."""
    return str(worker["url"]).partition("@")[0]


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limits.MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {limits.MAX_BODY_BYTES} bytes.")
    return bytes(body)


class _Relay(Response):
    """When the client leaves, the router's connection closes too, which aborts the request."""

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        body: bytes,
        during: AbstractContextManager[None] | None = None,
    ) -> None:
        self._during = during or nullcontext()
        self._upstream, self._request, self._body = upstream, request, body
        self._began = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._during:
                await while_connected(receive, self._copy(scope, send))
        except ClientDisconnect:
            pass
        except aiohttp.ClientError:
            # A reply that has begun is left without its end, so that it cannot look whole.
            if not self._began:
                await ErrorResponse(502, "The router or a server did not answer.")(
                    scope, receive, send
                )

    async def _copy(self, scope: Scope, send: Send) -> None:
        upstream, request = self._upstream, self._request
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        headers = {k: v for k, v in request.headers.items() if not k.startswith(_OWN_HEADERS)}
        headers.pop("content-length", None)
        if not upstream.passes_callers_key:
            headers.pop("authorization", None)
        async with upstream.session.request(
            request.method,
            URL(upstream.url + target.decode("latin-1"), encoded=True),
            headers=[*upstream.credentials, *headers.items()],
            data=self._body or None,
            allow_redirects=False,
        ) as reply:
            given = ((name.lower(), value) for name, value in reply.raw_headers)
            kept = [pair for pair in given if not pair[0].decode().startswith(_OWN_HEADERS)]
            self._began = True
            await send({"type": "http.response.start", "status": reply.status, "headers": kept})
            async for piece in reply.content.iter_any():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
