"""Runs a real Service for a test, and makes inputs for it."""

import asyncio
from contextlib import asynccontextmanager

import psutil

from ferrule.config.settings import Settings
from ferrule.engine.sequence import SequenceInput, TextOptions
from ferrule.engine.service import Service
from ferrule.protocol.request import Request, Sampling


@asynccontextmanager
async def running(folder, **settings):
    service = Service(
        Settings(model_path=str(folder), **{"cpu_threads": 1, "device": "cpu"} | settings)
    )
    try:
        await service.start()
        yield service
    finally:
        service.shutdown()


def seq_input(seed, tokens=24, prompt_tokens=20, text=None, request_id=None, **fields):
    """A sampled sequence. Its prompt and its output both follow from the seed."""
    prompt = [100 + (seed * 131 + 17 * place) % 9000 for place in range(prompt_tokens)]
    request = Request(prompt, tokens, Sampling(temperature=1.0, seed=seed), **fields)
    return SequenceInput(request_id or f"request-{seed}", request, text=text or TextOptions())


async def generate(service, *seq_inputs):
    with service.submit(list(seq_inputs)) as stream:
        return await stream.collect()


def output_of(*deltas):
    """What a client sees of one sequence, however it was cut into deltas."""
    return (
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.token_ids],
        [score for delta in deltas for score in delta.scores],
        [score for delta in deltas for score in delta.prompt_scores],
        deltas[-1].finish,
    )


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (nothing signals these conditions)
            await asyncio.sleep(0.002)


def children():
    return {child.pid for child in psutil.Process().children()}
