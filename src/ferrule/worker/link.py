"""The link between the front end and the worker: msgpack frames on an inherited socket pair.

The pair has no address, so no other process can reach it. The worker may block on a write; the
front end never does, and always reads, so a full buffer cannot deadlock them.
"""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import astuple, replace

from ferrule.protocol.messages import Event, Start, Submit
from ferrule.protocol.request import Request, Tokens
from ferrule.utils.channel import HEADER_BYTES, decoder, frame

FRAME_WAIT_S = 0.1  # in all, for the rest of frames that the front end has begun to write


class _Sibling(Struct, tag=True, array_like=True):
    """A Submit with the request of the one before it, so that `n` choices cost one copy."""

    sequence_id: int
    choice: int
    output: list[int]
    group: int
    imports: bool
    exports_from: int | None


def frame_events(events: list[Event]) -> bytes:
    frames, request = [], None
    for event in events:
        if isinstance(event, Submit) and event.request == request:
            sequence_id, _, *rest = astuple(event)
            frames.append(frame(_Sibling(sequence_id, *rest)))
        else:
            frames.append(frame(event))
            request = event.request if isinstance(event, Submit) else None
    return b"".join(frames)


class FrameReader:
    """Turns bytes, however they were cut, back into messages of the given types."""

    def __init__(self, types: Any) -> None:
        self._decode = decoder(types)
        self._buffer = bytearray()

    @property
    def in_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) > HEADER_BYTES:
            end = HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[HEADER_BYTES:end]))
            del buffer[:end]
        return messages


class Link:
    """The worker's end. Raises ConnectionError once the front end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._frames = FrameReader(Start | Event | _Sibling)
        self._request: Request | None = None  # of the newest Submit
        # By call and length: a choice that is submitted again, by itself, still shares its prompt.
        self._prompts: WeakValueDictionary[tuple[int, int], Tokens] = WeakValueDictionary()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self.wake_on(self._wake_reader.fileno(), lambda: None)

    def wake_on(self, descriptor: int, callback: Callable[[], None]) -> None:
        """Bytes there end a wait. They are dropped, and `callback` is called."""
        self._callbacks[descriptor] = callback
        self._poll.register(descriptor, select.POLLIN)

    def send(self, message: Struct) -> None:
        self._connection.sendall(frame(message))

    def receive(self, wait: bool, timeout_s: float | None = None) -> list[Any]:
        """The messages that have arrived. With `wait`, sleep until one does, or until `wake`."""
        timeout_ms = None if timeout_s is None else 1000 * timeout_s
        messages: list[Any] = []
        woken, deadline_s = False, None

        def patience_ms() -> float | None:
            # A socket holds one long prompt. Reading one a step would keep later requests waiting.
            nonlocal deadline_s
            if wait and not (messages or woken):
                return timeout_ms
            if not self._frames.in_frame:
                return 0
            deadline_s = deadline_s or monotonic() + FRAME_WAIT_S
            return max(0, 1000 * (deadline_s - monotonic()))

        while ready := self._poll.poll(patience_ms()):
            for descriptor, _ in ready:
                if callback := self._callbacks.get(descriptor):
                    woken = bool(os.read(descriptor, 4096))
                    callback()
                elif data := self._connection.recv(1 << 16):
                    messages += map(self._expand, self._frames.feed(data))
                else:
                    raise ConnectionError("the front end closed the link")
        return messages

    def wake(self) -> None:
        """End the current or the next wait. Any thread may call this."""
        with suppress(BlockingIOError):  # A full buffer will end the wait anyway.
            self._wake_writer.send(b"\0")

    def _expand(self, message: Start | Event | _Sibling) -> Start | Event:
        if isinstance(message, _Sibling):
            assert self._request
            sequence_id, *rest = astuple(message)
            return Submit(sequence_id, self._request, *rest)
        if isinstance(message, Submit):
            request = message.request
            known = self._prompts.setdefault((request.call_id, len(request.prompt)), request.prompt)
            if known is not request.prompt and known == request.prompt:
                message.request = replace(request, prompt=known)
            self._request = message.request
        return message
