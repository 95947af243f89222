"""Fetches a picture from a host that the operator allows, and from no other."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import aiohttp
from yarl import URL

from ferrule.config.settings import Settings
from ferrule.images.sources import too_many_bytes
from ferrule.utils.errors import BadRequest
from ferrule.utils.version import VERSION

MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 16 << 10
TIMEOUT_S = 30  # for all of one picture, redirects included

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"ferrule/{VERSION}", "Accept": "image/*", "Accept-Encoding": "identity"}
# An address in one of these stands for the IPv4 address in its last four bytes.
_HOLDS_IPV4 = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "64:ff9b::/96")))


def is_listed(host: str, domains: tuple[str, ...]) -> bool:
    """An entry is a name, an address, *.example.com for the names below one, or * for all."""
    host = host.lower().rstrip(".")
    entries = [entry.lower().strip("[]").rstrip(".") for entry in domains]
    return any(host == e or (e.startswith("*") and host.endswith(e[1:])) for e in entries)


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if any(ip in network for network in _HOLDS_IPV4):
            ip = IPv4Address(ip.packed[-4:])
        elif ip.sixtofour or ip.is_site_local or ip.is_reserved:
            return False
    return ip.is_global and not ip.is_multicast


async def download(
    source: str, settings: Settings, reserve: Callable[[int], None], field: str
) -> bytes:
    """`reserve` hears of the bytes as they arrive, and may raise. Raises BadRequest."""
    refused: list[str] = []

    def new_socket(target: Any) -> socket.socket:
        """This sees the very address that is called, so no second lookup can give another."""
        family, kind, protocol, _, (address, *_) = target
        if not _may_call(address, settings):
            refused.append(address)
            raise PermissionError
        return socket.socket(family, kind, protocol)

    try:
        url = _allowed_url(None, source, settings, field)
        async with (
            asyncio.timeout(TIMEOUT_S),
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=new_socket),
                headers=_HEADERS,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            ) as session,
        ):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        return await _body(reply, settings, reserve, field)
                    url = _allowed_url(url, reply.headers["Location"], settings, field)
        problem = f"it redirects more than {MAX_REDIRECTS} times"
    except BadRequest:
        raise
    except TimeoutError:
        problem = f"it took more than {TIMEOUT_S} s"
    except (ValueError, aiohttp.InvalidURL):
        problem = "the URL, or its host's certificate, is not valid"
    except (OSError, aiohttp.ClientError) as error:
        # The error's own text could tell a client of addresses inside the server's network.
        problem = f"the call failed ({type(error).__name__})"
        if refused:
            problem = "its host has a private address, which needs --allow-private-media-hosts"
    raise BadRequest(f"The picture cannot be fetched: {problem}.", field)


def _may_call(address: str, settings: Settings) -> bool:
    """An operator who lists an address itself means it. Whoever owns a name can move that."""
    for entry in settings.allowed_media_domains:
        with suppress(ValueError):
            if ip_address(entry.strip("[]")) == ip_address(address):
                return True
    return settings.allow_private_media_hosts or is_public(address)


def _allowed_url(base: URL | None, text: str, settings: Settings, field: str) -> URL:
    """The client gets the parsed URL, so that it cannot read another host out of the text."""
    if len(text) > MAX_URL_CHARACTERS:
        raise BadRequest(f"A URL may have {MAX_URL_CHARACTERS} characters.", field)
    url = base.join(URL(text)) if base else URL(text)
    host = url.raw_host
    if url.scheme in ("http", "https") and host and is_listed(host, settings.allowed_media_domains):
        return url
    which = "This one redirects to another. " if base else ""
    raise BadRequest(
        f"The server fetches pictures only from the hosts in its --allowed-media-domains. {which}"
        "Send the picture as a data: URL.",
        field,
    )


async def _body(
    reply: aiohttp.ClientResponse, settings: Settings, reserve: Callable[[int], None], field: str
) -> bytes:
    if reply.status != 200:
        message = f"The picture cannot be fetched: its host answered with status {reply.status}."
        raise BadRequest(message, field)
    data, max_bytes = bytearray(), settings.media_url_max_file_size_mb << 20
    if (reply.content_length or 0) > max_bytes:
        raise too_many_bytes(max_bytes, field)
    async for piece in reply.content.iter_any():
        if len(data) + len(piece) > max_bytes:
            raise too_many_bytes(max_bytes, field)
        reserve(len(piece))
        data += piece
    return bytes(data)
