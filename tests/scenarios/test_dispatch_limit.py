"""Under 2,028 clients, a rank's batch passed the size of DeepEP's low-latency buffer."""

import os

import pytest

from tests.support.crowd import crowd, outputs, seeded
from tests.support.server import Server

VARIABLES = {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "128"}
DECODE = """
    --tp-size 4 --dp-size 4 --enable-dp-attention --moe-a2a-backend deepep
    --deepep-mode low_latency --enable-two-batch-overlap --max-running-requests 4096
"""


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_one_server_reaches_the_limit_and_never_passes_it(deepseek):
    bodies = [seeded([n + 9] * 40, n, 24) for n in range(2028)]
    with Server(deepseek, *DECODE.split(), env=os.environ | VARIABLES) as server:
        replies = crowd(server.port, bodies)
        alone = [server.post("/generate", **body) for body in bodies[::500]]
        server.wait_until_idle()

        assert outputs(replies)[::500] == outputs(alone)
        assert {len(output) for output in outputs(replies)} == {24}
        assert server.metric("dispatch_peak_tokens") == 128
        assert server.metric("dispatch_passes_total", mode="normal") == 0
        assert server.metric("expert_tokens_total", ep_rank="3") > 0
        assert server.metric("num_worker_restarts_total") == 0
