"""A hybrid's conversation, with a real worker that is crowded, killed and put to sleep."""

import os
import signal

import pytest

from ferrule.engine.sequence import SequenceInput
from ferrule.protocol.request import Logprobs, Request, Sampling
from tests.support.checkpoints import with_tokenizer
from tests.support.families import each_family, write_family
from tests.support.service import generate, output_of, running, seq_input, until


def turn(prompt, tokens):
    sampling = Sampling(temperature=1.0, seed=1)
    return SequenceInput("turn", Request(prompt, tokens, sampling, logprobs=Logprobs(top=2)))


@pytest.mark.parametrize(
    "name", each_family("qwen3_5", among=["qwen3_5", "nemotron_3_latent", "granite_4", "lfm2"])
)
async def test_a_second_turn_is_the_same_cached_crowded_killed_and_woken(smollm, tmp_path, name):
    folder = write_family(with_tokenizer(tmp_path, smollm), name, vocab_size=49152)
    prompt = list(range(100, 150))
    async with running(folder, chunked_prefill_size=16, sleep_after=2) as service:
        (first,) = await generate(service, turn(prompt, 40))
        second = turn([*prompt, *first.token_ids, 7, 8, 9], 200)
        (cached,) = await generate(service, second)

        await until(lambda: service._supervisors[0].asleep)
        woken, *_ = await generate(service, second, *map(seq_input, range(5)))

        deltas = []
        with service.submit([second]) as stream:
            async for delta in stream:
                if not deltas:
                    os.kill(service.worker_pid, signal.SIGKILL)
                deltas.append(delta)
        await until(lambda: service.stats.restarts == 1)

    assert (cached.cached_tokens, woken.cached_tokens) == (80, 0)
    assert len(cached.token_ids) == 200
    assert output_of(cached) == output_of(woken) == output_of(*deltas)
