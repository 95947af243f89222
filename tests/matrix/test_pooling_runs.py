"""Models that pool work with every choice that applies to them, on real servers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import Engine
from tests.matrix.features import FEATURES, pooling_runs
from tests.matrix.kinds import POOLING_KINDS
from tests.support.adapters import write_adapter
from tests.support.pooling import random_prompts, write_pooler
from tests.support.server import Server, wait_until

RUNS = [
    pytest.param(kind, run, marks=[pytest.mark.full] * (n > 0), id=" ".join([kind, *run.values()]))
    for kind in POOLING_KINDS
    for n, run in enumerate(pooling_runs())
]
PROMPTS = random_prompts(1, 30, 200, 7)


@pytest.mark.parametrize(("kind", "run"), RUNS)
def test_a_pooling_run(kind, run, tmp_path):
    write_pooler(tmp_path, POOLING_KINDS[kind])
    flags = [word for name, choice in run.items() for word in FEATURES[name][choice].split()]
    formats = [FEATURES[name][run[name]].split() for name in ("weights", "KV", "executor")]
    words = [word for each in formats for word in each]
    options = {f[2:].replace("-", "_"): v for f, v in zip(words[::2], words[1::2], strict=True)}
    adapter = "a" if run["LoRA"] == "on" else None
    if adapter:
        options["lora_paths"] = f"a={write_adapter(tmp_path / 'adapter', tmp_path)}"
        flags += ["--lora-paths", options["lora_paths"]]
    with Engine(
        tmp_path, skip_tokenizer_init=True, device="cpu", cpu_threads=1, **options
    ) as plain:
        expected = [plain.encode(input_ids=p, lora_path=adapter)["embedding"] for p in PROMPTS]

    copies, killed = 8, run["worker"] == "killed"
    with Server(tmp_path, "--skip-tokenizer-init", "--cpu-threads", 1, *flags) as server:
        worker = server.worker
        with ThreadPoolExecutor() as pool:
            if killed:  # It is stopped first, so that it dies with the request unanswered.
                worker.suspend()
            reply = pool.submit(
                server.post, "/encode", input_ids=PROMPTS * copies, lora_path=adapter
            )
            if killed:
                wait_until(lambda: sum(r["num_reqs"] for r in server.http.get("/get_load").json()))
                worker.kill()
            got = [row["embedding"] for row in reply.result()]
        server.wait_until_idle()
        assert server.metric("num_worker_restarts_total") == killed

    if run["executor"] == "native":
        assert got == got[: len(PROMPTS)] * copies
    if (run["executor"], run["TP"]) == ("native", "1"):
        assert got == expected * copies
    else:  # The bounds, and their reasons, are those of test_matrix.py.
        bound = 0.1 if run["executor"] == "native" or run["KV"] == "FP8" else 1e-3
        np.testing.assert_allclose(got, expected * copies, rtol=0, atol=bound)
