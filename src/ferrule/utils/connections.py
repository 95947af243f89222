"""Accepts connections on any port, and leaves the descriptors that a restart or a grammar needs.

The system hands out the lowest free descriptor. So the next one's number shows how many are in use,
whatever uses them, and keeping connections below some number keeps all above it in reserve.
"""

import asyncio
import os
import resource
import select
import socket
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NoReturn

RESERVED_DESCRIPTORS = 128  # or 3/8 of a low limit. A worker takes 5, and 5 more while it spawns.
LEAST_IDLE_S = 1.0  # before a connection may be closed: its request may be on the way
RETRY_S = 0.02
ACCEPTS_AT_ONCE = 128  # between two turns of the event loop

_idle_since_s: OrderedDict[socket.socket, float] = OrderedDict()  # of all ports, oldest first


def mark_idle(connection: socket.socket) -> None:
    """From now on we only wait for the peer. If room is needed, the connection is shut down."""
    unmark_idle(connection)
    _idle_since_s[connection] = monotonic()


def unmark_idle(connection: socket.socket) -> None:
    """Call when the connection has a request to answer, and when it ends."""
    _idle_since_s.pop(connection, None)


async def accept_connections(
    listener: socket.socket, on_connection: Callable[[socket.socket], None]
) -> NoReturn:
    """While every connection is in use, new ones wait in the listener's backlog."""
    listener.setblocking(False)
    while True:
        await _readable(listener)
        if not await make_room():
            await asyncio.sleep(RETRY_S)
            continue
        try:
            for _ in range(ACCEPTS_AT_ONCE):
                on_connection(listener.accept()[0])
                if not _has_room():
                    break
        except BlockingIOError:
            pass
        except OSError:  # The peer has left already, or the whole system is out of descriptors.
            await asyncio.sleep(RETRY_S)


async def make_room() -> bool:
    """Closes idle connections until one more fits. False if there are too few of them."""
    while not _has_room():
        if not _shut_down_oldest():
            return False
        await asyncio.sleep(0.001)  # Its owner reads the end of the stream, and closes it.
    return True


def _has_room() -> bool:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    reserved = min(RESERVED_DESCRIPTORS, limit * 3 // 8)
    return limit == resource.RLIM_INFINITY or lowest_free < limit - reserved


def _shut_down_oldest() -> bool:
    for _ in range(len(_idle_since_s)):
        connection, since_s = next(iter(_idle_since_s.items()))
        if monotonic() - since_s < LEAST_IDLE_S:
            break
        unmark_idle(connection)
        if connection.fileno() < 0:
            continue
        if _has_bytes_in_transit(connection):
            mark_idle(connection)
            continue
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        return True
    return False


def _has_bytes_in_transit(connection: socket.socket) -> bool:
    """A request that we have yet to read, or the end of a reply that does not fit the socket."""
    poll = select.poll()
    poll.register(connection, select.POLLIN | select.POLLOUT)
    return [events for _, events in poll.poll(0)] != [select.POLLOUT]


async def _readable(listener: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), listener.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
