"""The frame parser takes what a peer sends, and nothing else."""

import asyncio
import random
import socket
import zlib
from contextlib import suppress

import pytest
from msgspec import msgpack

from ferrule.engine.disagg.hosts import is_allowed
from ferrule.engine.disagg.wire import HEADER, Declined, Pages, Pull, Reply, Scores, Wire
from ferrule.protocol.request import CacheKey
from ferrule.protocol.step import TokenLogprobs
from ferrule.utils.channel import Refused

MESSAGES = [
    Pull({"the config": "1"}, "tcp", "someone", 7, [1, 2, 3], 0, CacheKey("salt"), -1, 1, 2, (4,)),
    Pages(3, [5, 6], b"agent", [7, 8]),
    Scores([TokenLogprobs(-0.5, [(1, -0.1)], [-2.0])]),
    Declined("no", aborted=True),
]


def framed(body):
    return HEADER.pack(len(body), zlib.crc32(body)) + body


async def parse(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return await Wire(ours).receive(Pull | Reply)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 3])] = rng.randbytes(rng.choice([0, 1, 1, 5]))
    return bytes(data)


@pytest.mark.parametrize("count", [2000, pytest.param(300_000, marks=pytest.mark.full)])
async def test_a_mutated_frame_is_refused_or_is_a_valid_message(count):
    rng, taken = random.Random(0), 0
    for _ in range(count):
        message = rng.choice(MESSAGES)
        body = msgpack.encode(message)
        with suppress(ConnectionError):
            assert await parse(mutated(rng, framed(body))) == message  # or the checksum fails
        with suppress(Refused):
            forged = await parse(framed(mutated(rng, body)))
            taken += 1
            assert not isinstance(forged, Pull) or min(*forged.prompt, forged.first_page) >= 0

    assert 0 < taken < count / 2


async def test_a_huge_frame_is_refused_from_its_header_and_a_silence_ends():
    with pytest.raises(Refused, match="4294967295 bytes"):
        await parse(b"\xff" * 8)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(TimeoutError):
        await Wire(ours, silence_s=0.01).receive(Reply)


@pytest.mark.parametrize(("keys", "trust"), [("aa", True), ("ab", False), ((None, "a"), False)])
async def test_each_side_checks_the_other_s_key(keys, trust):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sides = Wire(ours).authenticate(keys[0], True), Wire(theirs).authenticate(keys[1], False)
        outcomes = await asyncio.gather(*sides, return_exceptions=True)

    assert [isinstance(step_output, Refused) for step_output in outcomes] == [not trust] * 2


def test_only_loopback_and_listed_hosts_are_allowed():
    listed = ("192.0.2.0/25", "Prefill.example", "2001:db8::1")
    allowed = ["127.0.0.9", "[::1]", "LOCALHOST", "192.0.2.7", "prefill.example", "[2001:db8:0::1]"]
    others = ["192.0.2.200", "0.0.0.0", "", "127.1", "2130706433", "localhost.example", "::"]
    others += ["::1%a..b"]

    assert [host for host in allowed + others if is_allowed(host, listed)] == allowed
