"""A stream's gaps while long prompts arrive, and what a transfer adds to the time to a first token.

One server has two cores; a prefill and a decode server have one each. Run it from the checkout,
with the test tools: python -m benchmarks.disaggregation [MODEL]
"""

import os
import random
import sys
import threading
import time
from statistics import median

import numpy as np

from tests.support.fleet import decode_server, prefill_server, sent_to
from tests.support.server import Server

PROMPT_TOKENS, STREAM_S, ROUNDS = 2000, 45, 3
rng = random.Random(0)


def body(prompt_tokens, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    return {"input_ids": rng.choices(range(40000), k=prompt_tokens), "sampling_params": sampling}


def seconds_to_first_token(server, route, request=None):
    began = time.perf_counter()
    server.post("/generate", **route(request or body(PROMPT_TOKENS, 1)))
    return time.perf_counter() - began


def gaps_ms(server, route):
    """The median and the 99th percentile, while one long prompt follows another."""
    done, times = threading.Event(), []

    def prompts():
        while not done.is_set():
            seconds_to_first_token(server, route)

    crowd = threading.Thread(target=prompts)
    with server.http.stream(
        "POST", "/generate", json=route(body(32, 4000)) | {"stream": True}
    ) as s:
        for _ in (line for line in s.iter_lines() if line.startswith("data: ")):
            times.append(time.perf_counter())
            if len(times) == 1:
                crowd.start()
            if times[-1] - times[0] > STREAM_S:
                break
    done.set()
    crowd.join()
    return (1000 * np.percentile(np.diff(times), [50, 99])).round().tolist()


def on_cores(cores, start, *arguments):
    os.sched_setaffinity(0, cores)  # which the server inherits
    return start(*arguments)


def main(model="HuggingFaceTB/SmolLM2-360M-Instruct"):
    cores = sorted(os.sched_getaffinity(0))[:2]
    flags = model, "--incremental-streaming-output"
    with on_cores(cores, Server, *flags) as server:
        print("one server, gaps in ms:", gaps_ms(server, dict), flush=True)
    with (
        on_cores(cores[:1], prefill_server, *flags) as prefill,
        on_cores(cores[1:], decode_server, *flags) as decode,
    ):
        os.sched_setaffinity(0, cores)

        def route(request):
            return sent_to(prefill.bootstrap_port, request)

        print("prefill and decode apart, gaps in ms:", gaps_ms(decode, route), flush=True)
        pairs = [
            (seconds_to_first_token(prefill, dict), seconds_to_first_token(decode, route))
            for _ in range(ROUNDS)
        ]
        # With the prompt in the prefill server's cache, the transfer is all that is left to time.
        seconds_to_first_token(prefill, dict, cached := body(PROMPT_TOKENS, 1))
        print(f"a transfer alone takes {seconds_to_first_token(decode, route, cached):.2f} s")
        assert decode.metric("prefilled_tokens_total") == 0
    print("seconds to a first token, without and with a transfer:", np.round(pairs, 2).tolist())
    print(f"the transfer adds {median(b / a for a, b in pairs) - 1:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
