"""Calls a server for `ferrule bench`, `chat` and `route`, and yields its events as they arrive."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError

CONNECT_TIMEOUT_S = 120  # A full backlog makes the kernel retry, for up to about this long.
LOOKUP_TIMEOUT_S = 30
LARGEST_MESSAGE_BYTES = 2**26
LARGEST_REFUSAL_BYTES = 2**16
OPENAI_URL = "https://api.openai.com/v1"
KEY_HELP = "The server's key. Default: $OPENAI_API_KEY, if $OPENAI_BASE_URL names this server."
_PORTS = {"http": 80, "https": 443}
# All that a terminal would obey but newline and tab, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class BenchFailed(StartError):
    """A request got no usable answer. `status` is 0 unless the server refused it."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(" ".join(printable(message).split())[:400].rstrip(".") + ".")
        self.status = status


def printable(text: str) -> str:
    """A server's text, with nothing left in it that a terminal takes for a command."""
    return _CONTROLS.sub("", text)


class _Address(NamedTuple):
    scheme: str
    host: str
    port: int
    prefix: str  # of every route


def _address(url: str) -> _Address | None:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in _PORTS or not parts.hostname:
            return None
        host, port = parts.hostname.encode("idna").decode(), parts.port or _PORTS[parts.scheme]
        prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
    except ValueError:
        return None
    return _Address(parts.scheme, host, port, prefix)


def key_from_environment(url: str) -> str | None:
    """$OPENAI_API_KEY, if this is the server to which OpenAI's own client would send it.

    $FERRULE_API_KEY is never sent: it says what a server accepts, and not where that server is.
    """
    owner = _address(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
    return os.environ.get("OPENAI_API_KEY") if _address(url) == owner else None


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not (address := _address(url)):
            raise StartError(
                f"{quoted(url)} is not a server's address, such as http://127.0.0.1:30000."
            )
        scheme, host, port, prefix = address
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartError("The API key must be printable ASCII; check how it was pasted.")
        authority = f"[{host}]" if ":" in host else host
        authority += f":{port}" if port != _PORTS[scheme] else ""
        self.url = f"{scheme}://{authority}{prefix}"
        self._headers = {"Accept-Encoding": "identity"}  # A compressor would hold tokens back.
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def objects(self, path: str, body: object = None) -> AsyncGenerator[dict[str, Any], None]:
        """A stream's events, or a plain reply's one object. With no `body` this is a GET."""
        pending, is_error = b"", False
        async with self._request(path, body) as reply:
            streams = "event-stream" in reply.headers.get("Content-Type", "").lower()
            async for piece in reply.content.iter_any():
                pending += piece
                if streams:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        field, _, data = (part.strip() for part in line.partition(b":"))
                        is_error |= field == b"error" or (field, data) == (b"event", b"error")
                        if field in (b"data", b"error") and data:
                            if is_error:
                                raise _reported(data)
                            if data == b"[DONE]":
                                return
                            yield _object(data)
                if len(pending) > LARGEST_MESSAGE_BYTES:
                    raise BenchFailed(f"The reply is over {LARGEST_MESSAGE_BYTES:,} bytes")
        if not streams:
            yield _object(pending)
        elif is_error:
            raise _reported(pending)
        elif pending.removeprefix(b"data:").strip() not in (b"", b"[DONE]"):
            raise BenchFailed("The stream was cut off in the middle of an event")

    async def post(self, path: str) -> None:
        """Calls a route whose reply says nothing but its status."""
        async with self._request(path, {}):
            pass

    async def get(self, path: str, timeout_s: float = LOOKUP_TIMEOUT_S) -> dict[str, Any]:
        try:
            async with asyncio.timeout(timeout_s):
                found = [item async for item in self.objects(path)]
        except TimeoutError:
            raise BenchFailed(f"{self.url}{path} gave no answer in {timeout_s:g} s") from None
        return found[0] if found else {}

    async def models(self) -> list[str]:
        listed = (await self.get("/v1/models")).get("data")
        cards = listed if isinstance(listed, list) else []
        return [str(card["id"]) for card in cards if isinstance(card, dict) and "id" in card]

    async def first_model(self) -> str:
        if names := await self.models():
            return names[0]
        raise BenchFailed(f"{self.url}/v1/models lists no model; name one with --model")

    @asynccontextmanager
    async def _request(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply of status 200, on a connection of its own. Leaving drops the connection.

        The key goes to `self.url` alone: no redirect is followed, and no proxy is used.
        """
        try:
            method, url = "GET" if body is None else "POST", self.url + path
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(force_close=True),
                    timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
                    headers=self._headers,
                    trust_env=False,
                ) as session,
                session.request(method, url, json=body, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    raise await _refusal(path, reply)
                yield reply
        except aiohttp.ClientConnectorError as error:
            raise BenchFailed(f"Cannot connect to {self.url} ({_reason(error.os_error)})") from None
        except aiohttp.ConnectionTimeoutError:
            raise BenchFailed(f"Cannot connect to {self.url} (timed out)") from None
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError):
            raise BenchFailed("The server closed the connection before its reply ended") from None
        except (aiohttp.ClientResponseError, aiohttp.http.HttpProcessingError):
            raise BenchFailed(f"{self.url} does not answer in HTTP") from None
        except aiohttp.ClientError as error:
            raise BenchFailed(f"The connection to {self.url} broke ({error})") from None


async def _refusal(path: str, reply: aiohttp.ClientResponse) -> BenchFailed:
    try:
        data = await reply.content.readexactly(LARGEST_REFUSAL_BYTES)
    except asyncio.IncompleteReadError as short:
        data = short.partial
    hint = " (see --api-key)" if reply.status in (401, 403) else ""
    return BenchFailed(f"{path} gave HTTP {reply.status}{hint}: {_complaint(data)}", reply.status)


def _object(data: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BenchFailed(f"The server sent {quoted(data)}, not a JSON object") from None
    if value.get("error") or value.get("object") == "error":
        raise _reported(data)
    return value


def _reported(data: bytes) -> BenchFailed:
    return BenchFailed(f"The server reported an error: {_complaint(data)}")


def _complaint(data: bytes) -> str:
    text = data.decode(errors="replace")
    try:
        match json.loads(text):
            case {"error": {"message": str(said)}} | {"error": str(said)} | {"message": str(said)}:
                return said
    except (ValueError, RecursionError):
        pass
    return text or "no reason given"


def _reason(error: OSError) -> str:
    if error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
