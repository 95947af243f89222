"""A small HTTP client: a connection for each request, and events as soon as they arrive."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import httptools
import msgspec

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError

CONNECT_TIMEOUT_S = 120  # A full backlog makes the kernel retry, for up to about this long.
LOOKUP_TIMEOUT_S = 30
LARGEST_MESSAGE_BYTES = 2**26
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


def _key_from_environment(address: _Address) -> str | None:
    """$OPENAI_API_KEY, if this is the server to which OpenAI's own client would send it.

    $FERRULE_API_KEY is never sent: it says what a server accepts, and not where that server is.
    """
    owner = _address(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
    return os.environ.get("OPENAI_API_KEY") if address == owner else None


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not (address := _address(url)):
            raise StartError(
                f"{quoted(url)} is not a server's address, such as http://127.0.0.1:30000."
            )
        scheme, self._host, self._port, self._prefix = address
        api_key = api_key or _key_from_environment(address)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartError("The API key must be printable ASCII; check how it was pasted.")
        self._tls = ssl.create_default_context() if scheme == "https" else None
        authority = f"[{self._host}]" if ":" in self._host else self._host
        authority += f":{self._port}" if self._port != _PORTS[scheme] else ""
        self.url = f"{scheme}://{authority}{self._prefix}"
        self._headers = f"Host: {authority}\r\nConnection: close\r\n"
        self._headers += f"Authorization: Bearer {api_key}\r\n" if api_key else ""

    async def objects(self, path: str, body: object = None) -> AsyncGenerator[dict[str, Any], None]:
        """A stream's events, or a plain reply's one object. With no `body` this is a GET."""
        reply, pending, is_error = _Reply(), b"", False
        async with aclosing(self._exchange(path, body, reply)) as pieces:
            async for piece in pieces:
                pending += piece
                if reply.streams:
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
        if not reply.streams:
            yield _object(pending)
        elif is_error:
            raise _reported(pending)
        elif pending.removeprefix(b"data:").strip() not in (b"", b"[DONE]"):
            raise BenchFailed("The stream was cut off in the middle of an event")

    async def post(self, path: str) -> None:
        """Calls a route whose reply says nothing but its status."""
        async for _ in self._exchange(path, {}, _Reply()):
            pass

    async def get(self, path: str) -> dict[str, Any]:
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                found = [item async for item in self.objects(path)]
        except TimeoutError:
            raise BenchFailed(f"{self.url}{path} gave no answer in {LOOKUP_TIMEOUT_S} s") from None
        return found[0] if found else {}

    async def models(self) -> list[str]:
        listed = (await self.get("/v1/models")).get("data")
        cards = listed if isinstance(listed, list) else []
        return [str(card["id"]) for card in cards if isinstance(card, dict) and "id" in card]

    async def first_model(self) -> str:
        if names := await self.models():
            return names[0]
        raise BenchFailed(f"{self.url}/v1/models lists no model; name one with --model")

    async def _exchange(
        self, path: str, body: object, reply: "_Reply"
    ) -> AsyncGenerator[bytes, None]:
        """The pieces of a successful reply's body. Closing this early drops the connection."""
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{'POST' if data else 'GET'} {self._prefix}{path} HTTP/1.1\r\n{self._headers}"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n" * bool(data)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                reader, writer = await asyncio.open_connection(
                    self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            raise BenchFailed(f"Cannot connect to {self.url} ({_reason(error)})") from None
        parser, refusal = httptools.HttpResponseParser(reply), b""
        try:
            writer.write(f"{head}\r\n".encode() + data)
            while not reply.complete and len(refusal) < 2**16:
                if not (received := await reader.read(2**16)):
                    if reply.sized or not reply.began:
                        raise BenchFailed("The server closed the connection before its reply ended")
                    break
                parser.feed_data(received)
                piece, reply.body = reply.body, b""
                if parser.get_status_code() == 200:
                    yield piece
                else:
                    refusal += piece
        except OSError as error:
            raise BenchFailed(f"The connection to {self.url} broke ({_reason(error)})") from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BenchFailed(f"{self.url} does not answer in HTTP") from None
        finally:
            writer.transport.abort()
        if (status := parser.get_status_code()) != 200:
            hint = " (see --api-key)" * (status in (401, 403))
            raise BenchFailed(f"{path} gave HTTP {status}{hint}: {_complaint(refusal)}", status)


class _Reply:
    """What httptools has found so far."""

    def __init__(self) -> None:
        self.began = self.complete = self.streams = self.sized = False
        self.body = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self.streams |= name.lower() == b"content-type" and b"event-stream" in value.lower()
        self.sized |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.began = True

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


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
