"""Under DP attention, a decoding rank's batch was padded to another's prefill, past its buffers."""

import os
import random

import pytest

from tests.support.crowd import all_at_once, outputs, seeded
from tests.support.server import Server

VARIABLES = {"SGLANG_CUTLASS_MOE": "True", "SGL_ENABLE_JIT_DEEPGEMM": "False"}
VARIABLES["CUDA_LAUNCH_BLOCKING"] = "1"
COMMAND = """
    --tokenizer-path {model} --trust-remote-code --enable-dp-attention --disable-radix-cache
    --max-running-requests 1024 --chunked-prefill-size 32768 --mem-fraction-static 0.85
    --cuda-graph-max-bs 1024 --max-prefill-tokens 32768 --attention-backend flashinfer
    --model-path={model} --host 127.0.0.1 --tensor-parallel-size=8 --data-parallel-size=8
"""


def eight_shots(count, words):
    def problem(rng):
        a, b = rng.randrange(100), rng.randrange(100)
        return f"Question: {' and so on' * words} What is {a} + {b}?\nAnswer: {a + b}\n\n"

    shots = "".join(problem(random.Random(shot)) for shot in range(8))
    return [shots + problem(random.Random(f"q{n}")).rpartition(" ")[0] for n in range(count)]


@pytest.mark.parametrize(
    ("count", "words"), [(160, 0), pytest.param(1319, 30, marks=pytest.mark.full)]
)
@pytest.mark.timeout(1200)
def test_all_are_answered_while_ranks_prefill_decode_and_idle(deepseek, count, words):
    bodies = [seeded(p, n, 4 + n % 9) for n, p in enumerate(eight_shots(count, words))]
    with Server(
        None, *COMMAND.format(model=deepseek).split(), env=os.environ | VARIABLES
    ) as server:
        replies = all_at_once(server, server.port, bodies)
        alone = [server.post("/generate", **body) for body in bodies[:: count // 4]]
        server.wait_until_idle()

        assert outputs(replies)[:: count // 4] == outputs(alone)
        assert [len(output) for output in outputs(replies)] == [4 + n % 9 for n in range(count)]
        assert server.metric("num_worker_restarts_total") == 0
        # More rows in one step than the outage had, against buffers of 1,024.
        assert server.metric("gathered_peak_tokens") > 2603
        assert server.metric("uneven_passes_total") > 0
