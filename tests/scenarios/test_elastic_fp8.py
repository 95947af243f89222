"""With elastic KV memory, an FP8 model's first request indexed out of bounds."""

import os

from ferrule.memory.registry import PoolRegistry
from tests.support.checkpoints import with_tokenizer
from tests.support.formats import write_quantized
from tests.support.server import Server

CHAT = {"messages": [{"role": "user", "content": "Who are you?"}], "temperature": 0}
CHAT |= {"max_tokens": 20, "logprobs": True}


def test_it_serves_alone_and_beside_another_quantized_model(tmp_path, smollm):
    sizes = {"vocab_size": 49152, "hidden_size": 64, "head_dim": 32}
    fp8, fp4 = (
        with_tokenizer(write_quantized(tmp_path, name, "qwen3", **sizes)[0], smollm)
        for name in ("fp8-block", "modelopt-nvfp4")
    )
    env = os.environ | {"ENABLE_KVCACHED": "true", "KVCACHED_AUTOPATCH": "1"}

    def chat(server):
        return server.post("/v1/chat/completions", **CHAT)["choices"]

    with Server(fp8, "--disable-elastic-memory", "--max-total-tokens", 512) as fixed:
        expected = chat(fixed)
    with Server(None, "--model", f"{fp8}/", "--disable-radix-cache", env=env) as server:
        assert chat(server) == expected
        with Server(fp4, "--disable-radix-cache", env=env) as neighbour:
            assert chat(neighbour) != chat(server) == expected
            demands = [record.demand for record in PoolRegistry("kvcached").records().values()]

        assert [demand.held > 0 for demand in demands] == [True, True]
        assert server.metric("num_worker_restarts_total") == 0
