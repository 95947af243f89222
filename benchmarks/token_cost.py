"""Print what a streamed token costs outside the executor: python benchmarks/token_cost.py [MODEL].

Linux only. It times the front end's process and the worker's main thread, which schedules.
"""

import http.client
import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 200
ROUNDS = 5


def cpu_s(threads: list[Path]) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def token_costs(port: int, seed: int, front_end: list[Path], scheduler: list[Path]) -> list[float]:
    """Seconds a token in one stream, after its first: on the clock, then in each group."""
    body = {
        "messages": [{"role": "user", "content": "Tell me a long story."}],
        "max_tokens": TOKENS + 1,
        "seed": seed,
        "ignore_eos": True,
        "stream": True,
    }
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    reply = connection.getresponse()
    assert reply.status == 200, reply.read()
    reply.readline()
    before = time.perf_counter(), cpu_s(front_end), cpu_s(scheduler)
    reply.read()
    after = time.perf_counter(), cpu_s(front_end), cpu_s(scheduler)
    connection.close()
    return [(end - start) / TOKENS for start, end in zip(before, after, strict=True)]


def main(model: str = MODEL, *flags: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "ferrule", "serve", model, "--port", str(port), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if not any("ready to roll" in line for line in server.stderr):
                sys.exit(f"The server did not start. To see why, run: {' '.join(command)}")
            front_end = list(Path(f"/proc/{server.pid}/task").iterdir())
            (worker,) = "".join((task / "children").read_text() for task in front_end).split()
            scheduler = [Path(f"/proc/{worker}/task/{worker}")]
            rounds = [token_costs(port, seed, front_end, scheduler) for seed in range(ROUNDS)]
        finally:
            server.terminate()
    step_s, front_end_s, scheduler_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"step      {step_s * 1e6:8.0f} µs")
    print(f"front end {front_end_s * 1e6:8.0f} µs")
    print(f"scheduler {scheduler_s * 1e6:8.0f} µs")
    print(f"together  {(front_end_s + scheduler_s) / step_s:8.1%} of a step")


if __name__ == "__main__":
    main(*sys.argv[1:])
