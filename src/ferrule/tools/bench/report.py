"""Sums up a run, under the JSON keys and printed labels that bench_serving's scripts parse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.tools.bench.load import BenchRun

WIDTH = 51
TOTALS = {
    "backend": "Backend",
    "request_rate": "Traffic request rate",
    "max_concurrency": "Max request concurrency",
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "input_throughput": "Input token throughput (tok/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_throughput": "Total token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "concurrency": "Concurrency",
    "accept_length": "Accept length",
}
UNSET = {"request_rate": "inf", "max_concurrency": "not set"}
TIMES = {
    "e2e_latency": ("E2E Latency", "End-to-End Latency"),
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-Token Latency"),
}
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def summarize(run: BenchRun) -> dict[str, Any]:
    """Failed requests add to the duration, and to no other figure."""
    good = run.successes
    inputs = sum(outcome.prompt_tokens for outcome in good)
    outputs = [outcome.output_tokens or 0 for outcome in good]
    after_first = [(o.latency_s - o.ttft_s, n - 1) for o, n in zip(good, outputs, strict=True)]
    return {
        "completed": len(good),
        "failed": len(run.outcomes) - len(good),
        "first_error": run.first_error,
        "duration": run.duration_s,
        "total_input_tokens": inputs,
        "total_output_tokens": sum(outputs),
        "request_throughput": len(good) / run.duration_s,
        "input_throughput": inputs / run.duration_s,
        "output_throughput": sum(outputs) / run.duration_s,
        "total_throughput": (inputs + sum(outputs)) / run.duration_s,
        "max_concurrent_requests": run.peak_concurrency,
        "concurrency": sum(outcome.latency_s for outcome in good) / run.duration_s,
        **_spread("e2e_latency", [outcome.latency_s for outcome in good]),
        **_spread("ttft", [outcome.ttft_s for outcome in good]),
        **_spread("tpot", [seconds / tokens for seconds, tokens in after_first if tokens > 0]),
        **_spread("itl", [itl for outcome in good for itl in outcome.itl_s]),
    }


def table(result: dict[str, Any]) -> str:
    lines = [" Serving Benchmark Result ".center(WIDTH, "=")]
    for key, label in TOTALS.items():
        if (value := UNSET.get(key) if result[key] is None else result[key]) is not None:
            lines.append(_row(label, value))
    for key, (label, heading) in TIMES.items():
        lines.append(heading.center(WIDTH, "-"))
        for figure in ("mean", *PERCENTILES):
            lines.append(_row(f"{figure.title()} {label} (ms)", result[f"{figure}_{key}_ms"]))  # noqa: PERF401
    return "\n".join([*lines, "=" * WIDTH])


def _row(label: str, value: object) -> str:
    return f"{label + ':':<41}{format(value, '.2f' if isinstance(value, float) else '')}"


def _spread(name: str, seconds: Sequence[float]) -> dict[str, float]:
    ms = np.array(seconds or [0.0]) * 1000
    figures = dict(zip(PERCENTILES, np.percentile(ms, list(PERCENTILES.values())), strict=True))
    figures |= {"mean": ms.mean(), "std": ms.std()}
    return {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
