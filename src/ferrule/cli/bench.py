"""`ferrule bench`: bench_serving's flags, checked before any request is sent."""

import argparse
import gc
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from ferrule.cli.command import CommandParser
from ferrule.config.flags import Flag, dashed, either, quoted
from ferrule.tools.bench.client import KEY_HELP, Client, key_from_environment
from ferrule.tools.bench.protocols import ROUTES
from ferrule.utils.errors import StartError
from ferrule.utils.files import check_writable
from ferrule.utils.system import raise_open_file_limit

Dataset = Literal["random", "random-ids", "generated-shared-prefix", "sharegpt", "custom", "gsm8k"]
GSM8K_FLAGS = ("--num-shots", "--num-questions", "--parallel")
MOST = 2**24  # of prompts, or of one prompt's tokens


def run(arguments: Sequence[str]) -> None:
    o = _options(arguments)
    is_bare_ipv6 = ":" in o.host and "://" not in o.host and not o.host.startswith("[")
    host = f"[{o.host}]" if is_bare_ipv6 else o.host
    url = o.base_url or f"{host}:{o.port}"
    client = Client(url, o.api_key or key_from_environment(url))

    import uvloop

    from ferrule.tools.bench import session

    if o.output_file:
        check_writable(Path(o.output_file), append=True)
    if o.plot:
        check_writable(Path(o.plot))
    raise_open_file_limit()
    # At Python's default, collecting takes a third of the client's time with 2,000 streams.
    gc.set_threshold(100_000)
    measure = session.measure_accuracy if o.dataset_name == "gsm8k" else session.measure_speed
    uvloop.run(measure(client, o))


def _options(arguments: Sequence[str]) -> argparse.Namespace:
    o = _parser().parse_flags(arguments)
    typed = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    marking = [flag for flag in GSM8K_FLAGS if any(map(flag.startswith, typed))]  # or cut short
    if not o.dataset_name:
        o.dataset_name = "gsm8k" if marking else "sharegpt" if o.dataset_path else "random"
    if marking and o.dataset_name != "gsm8k":
        raise StartError(f"{marking[0]} is for GSM8K, not for --dataset-name {o.dataset_name}.")
    if o.dataset_name in ("sharegpt", "custom", "gsm8k") and not o.dataset_path:
        raise StartError(f"The {o.dataset_name} data set needs its file; give --dataset-path.")
    if o.dataset_name == "gsm8k" and o.plot:
        raise StartError("--plot draws a load test, which GSM8K is not; remove one.")
    if o.plot and not o.plot.lower().endswith(".svg"):
        raise StartError(f"--plot writes an SVG, so {quoted(o.plot)} must end in .svg.")
    if o.backend and o.backend not in ROUTES:
        raise StartError(f"--backend takes {either(tuple(ROUTES))}, not {quoted(o.backend)}.")
    o.extra_request_body = json.loads(o.extra_request_body or "{}")
    if not isinstance(o.extra_request_body.get("sampling_params", {}), dict):
        raise StartError("sampling_params in --extra-request-body must be a JSON object.")
    o.request_rate, o.max_concurrency = o.request_rate or [math.inf], o.max_concurrency or [None]
    return o


def _parser() -> CommandParser:
    parser = CommandParser("bench", "Measure an OpenAI-compatible server's speed or accuracy.")

    def add(name: str, about: str, default: object = None, several: bool = False, **f: Any) -> None:
        f = {"type": str if default is None else type(default), "high": MOST, **f}
        flag = Flag("", about, name=name, **f)
        shape: dict[str, Any] = {"nargs": "+"} if several else {}
        group.add_argument(
            *map(dashed, flag.names),
            type=flag.parse,
            default=default,
            metavar="N" if flag.type in (int, float) else name.rpartition("_")[2].upper(),
            help=about if default is None else f"{about} Default: {default}.",
            **shape,
        )

    def switch(name: str, about: str) -> None:
        group.add_argument(dashed(name), action="store_true", help=about)

    group = parser.add_argument_group("server")
    add("base_url", "The server, in place of --host and --port.", aliases=("url",))
    add("host", "The server's host.", "127.0.0.1")
    add("port", "The server's port.", 30000, high=65535)
    add("api_key", KEY_HELP, form="secret")
    add("backend", f"{either(tuple(ROUTES))}. Default: sglang if it is there, else openai.")
    add("model", "Default: the first that the server lists.")
    add("tokenizer", "A folder or a hub name. Default: the model's.", form="path")
    group = parser.add_argument_group("workload")
    datasets = Flag("", "", type=Dataset).allowed
    add("dataset_name", f"{datasets}. Default: random, or sharegpt with a file.", type=Dataset)
    formats = "A JSON, JSONL, CSV, text or Parquet file."
    add("dataset_path", formats, form="path", aliases=("data_path",))
    add("num_prompts", "Requests in a run.", 1000)
    add("random_input_len", "Tokens in the longest prompt.", 1024)
    add("random_output_len", "Tokens in the longest output.", 1024)
    add("random_range_ratio", "Shortest length over longest.", 0.0, type=float, low=0, high=1)
    add("gsp_num_groups", "Prefixes.", 64)
    add("gsp_prompts_per_group", "Requests that share each prefix.", 16)
    add("gsp_system_prompt_len", "Tokens in a prefix.", 2048)
    add("gsp_question_len", "Tokens after it.", 128)
    add("gsp_output_len", "Tokens in an output.", 256)
    add("sharegpt_output_len", "Tokens in an output. Default: as in the file's answer.", type=int)
    add("sharegpt_context_len", "Skip records with more tokens than this.", type=int)
    add("seed", "Fixes the prompts and their arrivals.", 42, low=0, high=2**63)
    switch("apply_chat_template", "Wrap each prompt as a user's turn.")
    group = parser.add_argument_group("load; several rates or concurrencies make a sweep")
    rates = {"type": float, "low": 0.001, "high": math.inf}
    add("request_rate", "Mean arrivals a second. Default: inf.", None, True, **rates)
    add("max_concurrency", "Most requests at once. Default: no limit.", None, True, type=int)
    add("warmup_requests", "Requests sent before the clock starts.", 1, low=0)
    add("timeout", "Seconds after which a request has failed.", 21600.0, low=0.001)
    add("temperature", "0 is greedy.", 0.0, type=float, low=0, high=100)
    add("extra_request_body", "A JSON object to merge into each request.", form="json")
    switch("disable_stream", "Ask for whole answers.")
    switch("disable_ignore_eos", "Let the model end an answer early.")
    switch("flush_cache", "Empty the server's prefix cache before each run.")
    group = parser.add_argument_group("GSM8K")
    add("num_shots", "Solved examples, which are not asked.", 5, low=0)
    add("num_questions", "Questions asked.", 200)
    add("parallel", "Most questions at once.", 128)
    add("max_new_tokens", "Tokens in the longest answer.", 512)
    group = parser.add_argument_group("output")
    add("output_file", "Append a line of JSON for each run.", form="path")
    add("plot", "Draw latency against throughput in this SVG file.", form="path")
    switch("json", "Print a line of JSON for each run, in place of the table.")
    return parser
