"""Times `ferrule run-batch` on random models, where the runner's own costs show most.

python -m benchmarks.batch scale [ROWS]           time and memory at ROWS and at ten times as many
python -m benchmarks.batch prefixes TEST TRAIN    GSM8K with five shots, shuffled and sorted
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from tests.support.batches import SMALLEST, as_jsonl, results_in, row
from tests.support.checkpoints import with_tokenizer, write_llama

# The scheduler by itself keeps a few prefixes apart, so there are many, and the pool holds two.
SHOTS, QUESTIONS, PREFIXES, POOL_TOKENS = 5, 600, 30, 2048


def run(folder, model, rows, *flags):
    """The command's seconds, the sum of its processes' peak memory, and its results."""
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_bytes(as_jsonl(rows))
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "ferrule", "run-batch", model, "-i", source, "-o", output]
    began_s, peaks = time.perf_counter(), {}
    process = psutil.Popen([*command, *map(str, flags)], stderr=subprocess.PIPE, text=True)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):  # It has just ended.
            for one in (process, *process.children()):
                status = Path(f"/proc/{one.pid}/status").read_text()
                peaks[one.pid] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
        time.sleep(0.05)
    seconds = time.perf_counter() - began_s
    assert process.returncode == 0, process.stderr.read()
    results = results_in(output.read_bytes())
    assert len(results) == len(rows)
    assert not any(one["error"] for one in results)
    return seconds, sum(peaks.values()), results


def scale(folder, rows="10000"):
    figures = []
    for count in (int(rows), 10 * int(rows)):
        given = [row(f"row-{n}", prompt=f"Row {n}", max_tokens=1 + n % 2) for n in range(count)]
        seconds, peak, _ = run(folder, SMALLEST, given, "--cpu-threads", 1)
        figures.append((seconds, peak))
        print(f"{count:,} rows: {seconds:.1f} s, {peak / 1e6:.1f} MB", flush=True)
    (short, small), (long, large) = figures
    print(f"Time grows {long / short:.1f} times, and memory by {large / small - 1:.1%}.")


def prefixes(folder, test, train):
    tokenizer = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json")
    model = write_llama(folder / "model", vocab_size=49152, hidden_size=128, num_hidden_layers=4)
    with_tokenizer(model, Path(tokenizer))
    questions, solved = (
        list(map(json.loads, Path(path).read_text().splitlines())) for path in (test, train)
    )
    shots = [f"Question: {one['question']}\nAnswer: {one['answer']}\n\n" for one in solved]
    prompts = [
        "".join(shots[n % PREFIXES * SHOTS :][:SHOTS]) + f"Question: {one['question']}\nAnswer:"
        for n, one in enumerate(questions[:QUESTIONS])
    ]
    orders = {"sorted": sorted(prompts), "shuffled": random.Random(0).sample(prompts, len(prompts))}
    flags = ("--max-total-tokens", POOL_TOKENS, "--context-length", POOL_TOKENS, "--cpu-threads", 1)
    start_s = min(run(folder, model, [], *flags)[0] for _ in range(2))
    rates = dict.fromkeys(orders, 0)
    for name in [*orders] * 3:
        rows = [row(n, prompt=text, max_tokens=4, seed=0) for n, text in enumerate(orders[name])]
        seconds, _, results = run(folder, model, rows, *flags)
        usages = [one["response"]["body"]["usage"] for one in results]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        share = cached / sum(usage["prompt_tokens"] for usage in usages)
        rate = len(rows) / (seconds - start_s)
        rates[name] = max(rates[name], rate)
        print(f"{name}: {rate:.1f} rows/s, {share:.1%} of prompt tokens cached", flush=True)
    print(f"Shuffled rows run at {rates['shuffled'] / rates['sorted']:.1%} of the sorted rate.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"scale": scale, "prefixes": prefixes}[sys.argv[1]](Path(scratch), *sys.argv[2:])
