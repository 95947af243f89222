import asyncio
from types import SimpleNamespace

import pytest

from ferrule.engine.output.state import OutputState
from ferrule.engine.output.stream import Stream
from ferrule.engine.router import DpRank
from ferrule.protocol.messages import Finish, Update
from tests.support.service import seq_input


async def play(express, tokens):
    """Each Delta's tokens and its way, when the reader has a turn after each token."""
    sequence, got = OutputState(seq_input(0), 0, DpRank(0, 0), None), []
    stream = Stream([sequence], 1, None, SimpleNamespace(sequence_ended=lambda: None))
    stream.express = lambda take: (
        express(sequence.tokens[-1]) and not got.append([*take().token_ids])
    )

    async def read():
        async for delta in stream:
            got.append(("read", *delta.token_ids))  # noqa: PERF401 (the order is the point)

    reading = asyncio.create_task(read())
    for token in range(tokens):
        await asyncio.sleep(0)
        sequence.add(Update(0, [token]))
        sequence.on_change(sequence)
    await asyncio.sleep(0)
    sequence.end(Finish("length"))
    await reading
    return got


async def test_the_reader_gets_the_first_delta_the_last_and_those_that_are_declined():
    got = await play(lambda token: token != 2, 4)
    assert got == [("read", 0), [1], ("read", 2), [3], ("read",)]


async def test_a_failure_in_express_goes_to_the_reader_alone():
    with pytest.raises(ZeroDivisionError) as caught:
        await play(lambda token: 1 / 0, 3)
    assert "read" in [entry.name for entry in caught.traceback]
