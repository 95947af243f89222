"""Under 2,028 clients, a rank's batch passed the size of DeepEP's low-latency buffer."""

import os

import pytest

from tests.support.crowd import all_at_once, crowd, outputs, seeded
from tests.support.fleet import decode_server, prefill_server, router
from tests.support.server import Server

VARIABLES = {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "128"}
DECODE = """
    --tp-size 4 --dp-size 4 --enable-dp-attention --moe-a2a-backend deepep
    --deepep-mode low_latency --enable-two-batch-overlap --max-running-requests 4096
"""
EXPERTS = ("--moe-a2a-backend", "deepep")


@pytest.mark.parametrize(
    ("clients", "ranks"), [(300, 2), pytest.param(2028, 4, marks=pytest.mark.full)]
)
@pytest.mark.timeout(1200)
def test_a_decode_fleet_answers_every_client_within_the_limit(deepseek, clients, ranks):
    bodies = [seeded([n + 9] * 20, n, 40) for n in range(clients)]
    layout = (*DECODE.split(), "--tp-size", ranks, "--dp-size", ranks)
    with (
        prefill_server(deepseek, "--tp-size", ranks, "--attn-dp-size", ranks, *EXPERTS) as prefill,
        decode_server(deepseek, *layout, env=os.environ | VARIABLES) as decode,
        router([prefill, decode]) as port,
    ):
        replies = all_at_once(decode, port, bodies)

        assert decode.metric("prefilled_tokens_total") == 0
        assert decode.metric("dispatch_peak_tokens") == 128
        for server in prefill, decode:
            server.wait_until_idle()
            assert server.metric("num_worker_restarts_total") == 0
        assert {len(output) for output in outputs(replies)} == {40}
        assert outputs(replies)[::100] == outputs(crowd(prefill.port, bodies[::100]))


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
