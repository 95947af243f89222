"""Messages on a socket, as sized msgpack frames; and how two hosts come to trust each other."""

import hmac
import secrets
import socket
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import MsgspecError, Struct, msgpack

HEADER_BYTES = 4
NONCE_BYTES = 32
SILENCE_S = 20  # after which a peer whose host does not answer counts as gone
_encoder = msgpack.Encoder(enc_hook=array.tobytes)  # the only arrays are of int32 token ids


class Refused(ConnectionError):
    """The peer does not know the key, or sent what no peer of ours would."""


def frame(message: Struct) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def decoder(types: Any) -> Callable[[bytes | bytearray], Any]:
    def token_ids(_: type, data: bytes) -> "array[int]":
        (ids := array("i")).frombytes(data)
        return ids

    return msgpack.Decoder(types, dec_hook=token_ids).decode


class Handshake:
    """Each side proves that it knows the key, which never travels.

    Send `nonce`; then, each in answer to NONCE_BYTES from the peer, `opening` and `closing`.
    """

    def __init__(self, key: str | None, purpose: str, listening: bool) -> None:
        self.nonce = secrets.token_bytes(NONCE_BYTES)
        self._key, self._purpose, self._listening = (key or "").encode(), purpose, listening
        self._own = self._expected = b""
        self._trusted = False

    def opening(self, their_nonce: bytes) -> bytes:
        self._own = self._proof(self._listening, their_nonce + self.nonce)
        self._expected = self._proof(not self._listening, self.nonce + their_nonce)
        return b"" if self._listening else self._own

    def closing(self, their_proof: bytes) -> bytes:
        """A listener goes second, so that a stranger gets nothing to guess the key from."""
        self._trusted = hmac.compare_digest(their_proof, self._expected)
        return (self._own if self._trusted else bytes(NONCE_BYTES)) if self._listening else b""

    def conclude(self) -> None:
        if not self._trusted:
            raise Refused("its key is not ours")

    def _proof(self, listening: bool, nonces: bytes) -> bytes:
        return hmac.digest(self._key, f"{self._purpose} {listening}".encode() + nonces, "sha256")


class Channel:
    """Every call blocks, and raises OSError once the peer has gone or the socket times out."""

    def __init__(self, connection: socket.socket, types: Any, most_bytes: int = 2**31) -> None:
        self.socket = connection
        self._decode = decoder(types)
        self._most_bytes = most_bytes
        if connection.family != socket.AF_UNIX:
            _keep_alive(connection)

    def send(self, message: Struct) -> None:
        self.socket.sendall(frame(message))

    def receive(self) -> Any:
        size = int.from_bytes(self._take(HEADER_BYTES))
        if size > self._most_bytes:
            raise Refused(f"it sent a frame of {size} bytes")
        try:
            return self._decode(self._take(size))
        except (MsgspecError, UnicodeError, RecursionError) as error:
            raise Refused(f"it sent a broken frame ({error!s:.80})") from None

    def authenticate(self, key: str | None, purpose: str, listening: bool) -> None:
        handshake = Handshake(key, purpose, listening)
        self.socket.sendall(handshake.nonce)
        self.socket.sendall(handshake.opening(bytes(self._take(NONCE_BYTES))))
        self.socket.sendall(handshake.closing(bytes(self._take(NONCE_BYTES))))
        handshake.conclude()

    def _take(self, count: int) -> bytearray:
        data = bytearray(count)
        room = memoryview(data)
        while room:
            if not (received := self.socket.recv_into(room)):
                raise ConnectionError("it closed the connection")
            room = room[received:]
        return data


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The facts on which two peers differ, by name. Empty if there is none."""
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    facts = [
        f"{n!s:.80} is {theirs.get(n)!r:.80} there and {ours.get(n)!r:.80} here" for n in names
    ]
    if ours.keys() != theirs.keys():  # Every release compares a fixed set of facts.
        facts.insert(0, "the two run different releases of Ferrule, and need the same one")
    return "; ".join(facts)


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = {"TCP_KEEPIDLE": SILENCE_S // 4, "TCP_KEEPINTVL": SILENCE_S // 4, "TCP_KEEPCNT": 3}
    for name, value in ({"TCP_NODELAY": 1} | probes).items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
