"""Tests the torch executor on a GPU, then times a Llama-3.1-8B shape. See docs/gpu.md.

It needs no network, tokenizer or server, and writes its JSON after every stage.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from ferrule.protocol.request import Request, Sampling
from ferrule.utils.files import write_whole
from tests.support.driver import Driver
from tests.support.published import LLAMA_8B

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 330
TINY = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "torch_dtype": "float16",
}
GREEDY, NUCLEUS = Sampling(), Sampling(temperature=0.8, top_p=0.9)
# Name: sequences, prompt tokens, new tokens, sampling.
LOADS = {
    "one_stream": (1, 128, 256, GREEDY),
    "one_stream_top_p": (1, 128, 256, NUCLEUS),
    "one_stream_32k_context": (1, 32768, 64, GREEDY),
    "batch_64": (64, 512, 256, GREEDY),
    "batch_256": (256, 256, 128, NUCLEUS),
}
TINY_LOADS = {"one_stream": (1, 20, 5, GREEDY), "batch_3": (3, 2, 5, NUCLEUS)}


def run_tests(pattern):
    """The kernel, executor and oracle tests that need no download and no CPU kernels."""
    chosen = f"torch and not (native or smollm or ahead_of_time or gpu_check) and ({pattern})"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
        command += ["tests/backends/torch", "tests/models", "-k", chosen]
        if torch.cuda.is_available() and find_spec("xdist"):
            command += ["-n", "8"]  # Compiling takes most of the time.
        # An interrupted pytest still writes its report.
        command = ["timeout", "--signal=INT", "--kill-after=20", str(TEST_SECONDS), *command]
        threads = {"OMP_NUM_THREADS": "1"}
        status = subprocess.run(command, cwd=ROOT, env=os.environ | threads, check=False).returncode
        cases = list(ET.parse(report).iter("testcase")) if report.exists() else []
    failed = [c.get("name") for c in cases if any(e.tag in ("failure", "error") for e in c)]
    skipped = sum(c.find("skipped") is not None for c in cases)
    passed = len(cases) - len(failed) - skipped
    return {"exit_status": status, "passed": passed, "skipped": skipped, "failed": failed}


def time_load(driver, sequences, prompt_tokens, new_tokens, sampling):
    """Decoding is timed over the steps in which every sequence decodes."""
    executor, ends, busy = driver.executor, [], []
    sample = executor.sample

    def timed(*masks):
        wait = sample(*masks)

        def step_output():
            got = wait()
            ends.append(time.perf_counter())
            busy.append(got.seconds)
            return got

        return step_output

    size = (sequences, prompt_tokens)
    prompts = np.random.default_rng(size).integers(executor.plan.vocab.config_size, size=size)
    executor.sample, driver.steps, began = timed, [], time.perf_counter()
    answers = driver.run(*(Request(prompt, new_tokens, sampling) for prompt in prompts.tolist()))
    executor.sample = sample
    assert all(len(answer.tokens) == new_tokens for answer in answers), answers[0].finish

    rows = [[seq.rows for seq in step.scheduled] for step in driver.steps]
    first, *steady = [index for index, each in enumerate(rows) if each == [1] * sequences]
    seconds = sum(ends[index] - ends[index - 1] for index in steady)
    return {
        "prefill_tokens_per_s": round(prompts.size / (ends[first - 1] - began), 1),
        "decode_tokens_per_s": round(sequences * len(steady) / seconds, 1),
        "decode_step_ms": round(1000 * seconds / len(steady), 3),
        "device_idle_share": round(1 - sum(busy[index] for index in steady) / seconds, 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="time a tiny model, on any device")
    parser.add_argument("--tests", default="torch", help="a pytest -k pattern, or 'none'")
    parser.add_argument("--settings", type=json.loads, default={}, help="server settings, as JSON")
    parser.add_argument("--output", type=Path, default=Path(os.getenv("OUT", ""), "gpu-check.json"))
    arguments, on_gpu = parser.parse_args(), torch.cuda.is_available()
    if not (on_gpu or arguments.tiny):
        sys.exit(f"torch {torch.__version__} finds no GPU; add --tiny to run on the CPU device.")
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    import triton

    figures = {}

    def record(**more):
        figures.update(more)
        write_whole(arguments.output, json.dumps(figures, indent=2).encode() + b"\n")
        print(json.dumps(more), flush=True)

    config, loads = (TINY, TINY_LOADS) if arguments.tiny else (LLAMA_8B, LOADS)
    settings = {
        "executor": "torch",
        "device": "cuda" if on_gpu else "cpu",
        "attention_backend": "triton",
        "load_format": "dummy",
        "cuda_graph_max_bs": max(load[0] for load in loads.values()),
        "max_total_tokens": 256 if arguments.tiny else 2**17,
        "disable_radix_cache": True,
    } | arguments.settings
    record(torch=torch.__version__, triton=triton.__version__, model=config, settings=settings)
    if arguments.tests != "none":
        record(tests=run_tests(arguments.tests))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        began = time.perf_counter()
        with Driver(Path(folder), **settings) as driver:
            record(executor=driver.executor.description)
            record(start_s=round(time.perf_counter() - began, 1))
            for name, load in loads.items():
                record(**{name: time_load(driver, *load)})
            if on_gpu:
                planned = driver.executor.plan.memory_bytes
                record(planned_bytes=planned, peak_bytes=torch.cuda.max_memory_reserved())
    sys.exit(figures.get("tests", {}).get("exit_status", 0))


if __name__ == "__main__":
    main()
