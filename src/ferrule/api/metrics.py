"""Prometheus metrics, under SGLang's names and labels so that its dashboards work."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ferrule.core.mesh import Mesh, even_share
from ferrule.core.step import Traffic
from ferrule.frontend.meter import Latency
from ferrule.frontend.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS_S = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 4, 6, 8)]
_HISTOGRAMS: dict[Latency, tuple[str, str]] = {
    "queue": ("queue_time_seconds", "From arrival to the first step."),
    "first_token": ("time_to_first_token_seconds", "From arrival to the first token."),
    "inter_token": ("inter_token_latency_seconds", "From one token to the next."),
    "end_to_end": ("e2e_request_latency_seconds", "From arrival to the last token."),
}
_TRAFFIC = {
    "expert_tokens_total": "Rows that chose an expert, over all layers.",
    "dispatch_passes_total": "Forward passes that dispatched rows to experts.",
    "dispatch_peak_tokens": "The most rows that a rank has dispatched in a low-latency pass.",
    "uneven_passes_total": "Passes in which a group had over four times the rows of another.",
    "gathered_peak_tokens": "The most rows that all groups have had in one pass.",
}


class Metrics:
    """Latencies are counted as they happen. The rest is read from the Service at each scrape."""

    def __init__(self, service: Service, model_name: str) -> None:
        self._service, mode = service, service.settings.disaggregation_mode
        self._labels = {
            "model_name": model_name,
            "engine_type": "unified" if mode == "null" else mode,
        }
        # The library's own Histogram takes two locks and walks its buckets, for every token.
        self._counts = {latency: [0] * (len(_BUCKETS_S) + 1) for latency in _HISTOGRAMS}
        self._sums_s = dict.fromkeys(_HISTOGRAMS, 0.0)
        service.meter.observe = self._observe

    def collect(self) -> Iterator[Metric]:
        plan, load, stats = self._service.plan, self._service.load, self._service.stats
        hit_rate = stats.cached_tokens / max(stats.prompt_tokens, 1)
        used, pool = load.used_pages * plan.kv.page_size, self._service.pool_tokens
        gauges = [
            ("num_running_reqs", load.running, "Sequences that run."),
            ("num_queue_reqs", load.waiting, "Sequences that wait."),
            ("num_used_tokens", used, "KV slots in use."),
            ("token_usage", used / pool, "The share of KV slots in use."),
            ("max_total_num_tokens", pool, "KV slots in the pool."),
            ("gen_throughput", stats.tokens_per_s, "Tokens generated a second."),
            ("cache_hit_rate", hit_rate, "The share of prompt tokens found in the cache."),
        ]
        if plan.speculation:
            gauges += [
                ("spec_accept_length", stats.guesses.length, "Tokens a step of decoding."),
                ("spec_accept_rate", stats.guesses.rate, "The share of guesses that were right."),
            ]
        counters: list[tuple[str, float, str]] = [
            ("prompt_tokens", stats.prompt_tokens, "Prompt tokens."),
            ("generation_tokens", stats.generated_tokens, "Tokens generated."),
            ("cached_tokens", stats.cached_tokens, "Prompt tokens found in the cache."),
            ("prefilled_tokens", stats.prefilled_tokens, "Prompt tokens computed, but the last."),
            ("num_requests", stats.sequences, "Sequences that have ended."),
            ("num_aborted_requests", stats.aborts, "Sequences that were aborted."),
            ("num_retracted_requests", stats.preemptions, "Pre-emptions."),
            ("num_worker_restarts", stats.restarts, "Restarts of the worker."),
        ]
        if plan.transfers:
            moved = stats.transfers
            gauges.append(("num_transfer_queue_reqs", moved.active, "KV transfers under way."))
            counters += [
                ("kv_transfers", moved.count, "KV transfers that were completed."),
                ("kv_transfer_seconds", moved.seconds, "Their time, with that of the prefill."),
                ("kv_transfer_bytes", moved.bytes, "Bytes of KV sent or fetched."),
                ("kv_transfer_fallbacks", moved.fallbacks, "Prompts computed for want of KV."),
                ("kv_transfer_failures", moved.failures, "Transfers that the sender gave up."),
            ]
        ranked = self._labels | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        for name, value, about in gauges:
            gauge = GaugeMetricFamily(f"sglang:{name}", about, labels=list(ranked))
            gauge.add_metric(list(ranked.values()), value)
            yield gauge
        for name, value, about in counters:
            counter = CounterMetricFamily(f"sglang:{name}", about, labels=list(self._labels))
            counter.add_metric(list(self._labels.values()), value)
            yield counter
        yield from self._traffic()
        edges = [*map(str, _BUCKETS_S), "+Inf"]
        for latency, (name, about) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"sglang:{name}", about, labels=list(self._labels))
            buckets = list(zip(edges, accumulate(self._counts[latency]), strict=True))
            histogram.add_metric(list(self._labels.values()), buckets, self._sums_s[latency])
            yield histogram

    def _traffic(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for replica, traffic in enumerate(self._service.traffic):
            for name, value, more in _samples(traffic, self._service.plan.mesh) if traffic else ():
                kind = "counter" if name.endswith("_total") else "gauge"
                family = Metric(f"sglang:{name.removesuffix('_total')}", _TRAFFIC[name], kind)
                labels = self._labels | {"replica": str(replica)} | more
                families.setdefault(name, family).add_sample(f"sglang:{name}", labels, value)
        return iter(families.values())

    def _observe(self, latency: Latency, seconds: float) -> None:
        self._counts[latency][bisect_left(_BUCKETS_S, seconds)] += 1
        self._sums_s[latency] += seconds


def render(models: list[Metrics]) -> bytes:
    """A name may stand only once, so the models' samples share their families."""
    families: dict[str, Metric] = {}
    for family in (family for metrics in models for family in metrics.collect()):
        if (first := families.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return generate_latest(SimpleNamespace(collect=families.values))


def _samples(traffic: Traffic, mesh: Mesh) -> Iterator[tuple[str, int, dict[str, str]]]:
    for holder in range(mesh.expert_sets):
        for expert in even_share(len(traffic.expert_rows), mesh.expert_sets, holder):
            labels = {"ep_rank": str(holder), "expert": str(expert)}
            yield "expert_tokens_total", traffic.expert_rows[expert], labels
    if mesh.dispatch != "none":
        yield "dispatch_passes_total", traffic.low_latency_passes, {"mode": "low_latency"}
        yield "dispatch_passes_total", traffic.normal_passes, {"mode": "normal"}
        yield "dispatch_peak_tokens", traffic.peak_rows, {}
    if mesh.groups > 1:
        yield "uneven_passes_total", traffic.uneven_passes, {}
        yield "gathered_peak_tokens", traffic.gathered_rows, {}
