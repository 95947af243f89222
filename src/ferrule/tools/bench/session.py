"""One `ferrule bench` from start to end: finds the model, runs each load and writes the results."""

import json
import math
import os
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ferrule.tools.bench import gsm8k, report
from ferrule.tools.bench.client import BenchFailed, Client, printable
from ferrule.tools.bench.load import BenchLoad, Sender
from ferrule.tools.bench.plot import plot
from ferrule.tools.bench.protocols import CHAT, ROUTES, BenchRequest, Protocol
from ferrule.tools.bench.workloads import Workloads
from ferrule.tools.corpus import PromptAndAnswer, read_exchanges
from ferrule.utils.errors import StartError
from ferrule.utils.files import append_line, write_whole
from ferrule.weights.hub import find_model

WARMUP_OUTPUT_TOKENS = 32


async def measure_accuracy(client: Client, o: Namespace) -> None:
    path = Path(o.dataset_path)
    requests, labels = gsm8k.read_questions(path, o.num_shots, o.num_questions, o.max_new_tokens)
    backend, protocol, _ = await _identify(client, o)
    model, protocol = protocol.model, replace(protocol, stream=False)
    run = await Sender(client, protocol, o.timeout).run(requests, BenchLoad(concurrency=o.parallel))
    result = {"backend": backend, "model": model, "dataset_name": "gsm8k", "num_shots": o.num_shots}
    result |= gsm8k.mark(run, labels)
    _write_result(result, gsm8k.table(result), o)


async def measure_speed(client: Client, o: Namespace) -> None:
    source = [pair for _, pair in read_exchanges(Path(o.dataset_path))] if o.dataset_path else []
    backend, protocol, tokenizer = await _identify(client, o)
    protocol = replace(protocol, stream=not o.disable_stream, ignore_eos=not o.disable_ignore_eos)
    sender, workloads = Sender(client, protocol, o.timeout), _workloads(tokenizer, o.seed)
    results: list[dict[str, Any]] = []
    for rate, concurrency in product(o.request_rate, o.max_concurrency):
        # Each run draws new prompts, so that it does not find the last one's in the prefix cache.
        requests = _requests(workloads, o, source, protocol.route)
        if not results and o.warmup_requests:
            await _warm_up(sender, requests[0], o.warmup_requests)
        if o.flush_cache:
            await client.post("/flush_cache")
        run = await sender.run(requests, BenchLoad(rate, concurrency), o.seed)
        for outcome in run.successes:
            if outcome.output_tokens is None:
                outcome.output_tokens = workloads.count(outcome.text)
        accept_length = await _accept_length(client, protocol) if "sglang" in backend else None
        result = {
            "backend": backend,
            "model": protocol.model,
            "dataset_name": o.dataset_name,
            "request_rate": rate if math.isfinite(rate) else None,
            "max_concurrency": concurrency,
            "random_input_len": o.random_input_len,
            "random_output_len": o.random_output_len,
            "random_range_ratio": o.random_range_ratio,
            **report.summarize(run),
            "accept_length": accept_length,
        }
        _write_result(result, report.table(result), o)
        results.append(result)
        if o.plot:
            write_whole(Path(o.plot), plot(results).encode())


async def _identify(client: Client, o: Namespace) -> tuple[str, Protocol, str]:
    """The back end, its protocol and the tokenizer: as the flags say, or as the server does."""
    is_sglang = "sglang" in (o.backend or "sglang")
    info = await _sglang_info(client, "model_info") if is_sglang else {}
    backend = o.backend or ("sglang" if "model_path" in info else "openai")
    model = o.model or await client.first_model()
    one_of_several = False
    if o.model and is_sglang:
        with suppress(BenchFailed):
            one_of_several = len(await client.models()) > 1
    protocol = Protocol(
        ROUTES[backend],
        model,
        temperature=o.temperature,
        extra=o.extra_request_body,
        one_of_several=one_of_several,
    )
    if one_of_several:
        info = await _sglang_info(client, "model_info", model)
    known = info.get("tokenizer_path") or info.get("model_path")
    # The server's folder is of no use on another machine, where --model may name a copy.
    is_copy = o.model and not one_of_several and not os.path.isdir(str(known))  # noqa: ASYNC240, PTH112
    usable = isinstance(known, str) and not is_copy
    return backend, protocol, str(o.tokenizer or (known if usable else model))


async def _sglang_info(client: Client, name: str, model: str | None = None) -> dict[str, Any]:
    query = f"?{urlencode({'model': model})}" if model else ""
    for path in (f"/{name}", f"/get_{name}"):
        with suppress(BenchFailed):
            return await client.get(path + query)
    return {}


async def _accept_length(client: Client, protocol: Protocol) -> float | None:
    model = protocol.model if protocol.one_of_several else None
    states = (await _sglang_info(client, "server_info", model)).get("internal_states")
    lengths = []
    for state in states if isinstance(states, list) else ():
        match state:
            case {"avg_spec_accept_length": int(length) | float(length)} if length > 0:
                lengths.append(length)
    return sum(lengths) / len(lengths) if lengths else None


def _workloads(tokenizer: str, seed: int) -> Workloads:
    try:
        return Workloads(find_model(tokenizer, weights=False), seed)
    except StartError as error:
        reason = printable(str(error)).rstrip(".")
        raise StartError(f"Name the model's tokenizer with --tokenizer ({reason}).") from None


def _requests(
    make: Workloads, o: Namespace, source: list[PromptAndAnswer], route: str
) -> list[BenchRequest]:
    if o.dataset_name == "generated-shared-prefix":
        lengths = o.gsp_system_prompt_len, o.gsp_question_len, o.gsp_output_len
        requests = make.shared_prefix(o.gsp_num_groups, o.gsp_prompts_per_group, *lengths)
    elif o.dataset_name in ("random", "random-ids"):
        inputs = make.lengths(o.num_prompts, o.random_input_len, o.random_range_ratio)
        outputs = make.lengths(o.num_prompts, o.random_output_len, o.random_range_ratio)
        if o.dataset_name == "random-ids" and route != CHAT and not o.apply_chat_template:
            return make.random_ids(inputs, outputs)
        requests = make.random_text(inputs, outputs, source)
    else:
        limits = o.sharegpt_output_len, o.sharegpt_context_len
        requests = make.from_file(source, o.num_prompts, *limits)
        if len(requests) < o.num_prompts:
            print(f"Sending all {len(requests):,} usable prompts of the file.", file=sys.stderr)
    return make.as_chats(requests) if o.apply_chat_template and route != CHAT else requests


async def _warm_up(sender: Sender, request: BenchRequest, count: int) -> None:
    short = replace(request, output_tokens=min(request.output_tokens, WARMUP_OUTPUT_TOKENS))
    run = await sender.run([short] * count, BenchLoad())
    if not run.successes:
        raise StartError(f"The warm-up request failed: {run.first_error}")


def _write_result(result: dict[str, Any], table: str, o: Namespace) -> None:
    print(json.dumps(result) if o.json else table, flush=True)
    if o.output_file:
        append_line(Path(o.output_file), json.dumps(result))
    if not result["completed"]:
        raise StartError(f"Every request failed; the first cause: {result['first_error']}")
    if result["failed"]:
        counts = f"{result['failed']:,} of {result['failed'] + result['completed']:,}"
        cause = result["first_error"]
        print(f"{counts} requests failed; the first cause: {cause}", file=sys.stderr)
