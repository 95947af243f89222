"""Mixed traffic for a long time: by itself, beside greedy clients, and then with killed workers.

Every bystander's answer must be, to the bit, what the request got alone at the start, and the
server must stay under a cap on its memory. Run it from the checkout, with the test tools:
python -m benchmarks.soak MINUTES MODEL [FLAGS of ferrule serve]
"""

import argparse
import itertools
import math
import os
import random
import signal
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from benchmarks.greedy import Greedy
from tests.support.crowd import seeded
from tests.support.server import Server, events, wait_until

KEYS = {"bystanders": "one", "greedy": "other"}
KILL_EVERY_S, WATCH_EVERY_S = 60, 0.1
CLIENTS, MEAN_PAUSE_S = 24, 0.5
SCHEMA = '{"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}'
SAMPLINGS = [
    {},
    {"top_k": 20, "top_p": 0.9, "frequency_penalty": 0.5},
    {"regex": "[a-z ]{300}"},
    {"json_schema": SCHEMA, "ignore_eos": False},
    {"stop": ["e", "the"]},
]
BAD_BODIES = [
    b"{",
    b"\xff\xfe",
    b'{"input_ids": [99999999]}',
    b'{"text": "a", "sampling_params": {"temperature": -1}}',
    b'{"text": "a", "sampling_params": {"regex": "("}}',
    b'{"text": "a", "sampling_params": {"json_schema": "{\\"type\\": 7}"}}',
    b'{"input_ids": [' + b"1," * 200_000 + b"1]}",
]


def catalogue(rng):
    """Routes and bodies. Prompts share prefixes, and together overflow a small cache."""
    stems = [rng.choices(range(9000), k=rng.choice([0, 40, 600])) for _ in range(12)]
    for seed in range(160):
        prompt = rng.choice(stems) + rng.choices(range(9000), k=rng.randint(1, 99))
        body = seeded(prompt, seed, rng.choice([1, 20, 120]), stream=seed % 3 == 0)
        body["sampling_params"] |= rng.choice(SAMPLINGS)
        yield "/generate", body
    for seed in range(40):
        messages = [{"role": "user", "content": f"Count to {seed}. " * rng.randint(1, 30)}]
        body = {"messages": messages, "seed": seed, "max_tokens": 40, "logprobs": True}
        yield "/v1/chat/completions", body | {"n": 1 + seed % 3, "model": "any"}


def answer(server, route, body):
    """What was answered, the seconds to a stream's first token, and those to the end."""
    began_s, first_s = time.monotonic(), math.nan
    if body.get("stream"):
        with server.http.stream("POST", route, json=body) as reply:
            lines = (line for line in reply.raise_for_status().iter_lines() if line[:5] == "data:")
            first = next(lines)
            first_s = time.monotonic() - began_s
            *_, last, end = first, *lines
        (last,) = events([last, end])
    else:
        last = server.post(route, **body)
    said = last.get("choices") or (last["text"], last["meta_info"]["output_token_logprobs"])
    return said, first_s, time.monotonic() - began_s


def visit(server, known, waits, rng):
    """Does one thing that a client might, and says how it went."""
    route, body, expected = rng.choice(known)
    match rng.choices(["ask", "bad", "leave", "half", "watch"], [14, 2, 2, 1, 1])[0]:
        case "ask":
            said, *seconds = answer(server, route, body)
            waits.append(seconds)
            return "answered" if said == expected else "WRONG"
        case "bad":
            status = server.http.post("/generate", content=rng.choice(BAD_BODIES)).status_code
            return "refused" if status == 400 else f"STATUS {status}"
        case "leave":
            with server.http.stream("POST", route, json=body | {"stream": True}) as stream:
                list(itertools.islice(stream.iter_lines(), rng.randrange(3)))
            return "left"
        case "half":
            with socket.create_connection((server.host, server.port)) as connection:
                connection.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
            return "left"
    server.metric("num_running_reqs")
    return "watched"


def repeat(name, act, rng, done):
    """Counts how it went. Capitals mark a failure."""
    outcomes = Counter()
    while not done.wait(rng.expovariate(1 / MEAN_PAUSE_S)):
        try:
            outcomes.update(f"{name} {outcome}" for outcome in act(rng))
        except Exception as error:
            outcomes[f"{name} LOST {error!r:.200}"] += 1
    return outcomes


class MemoryWatch:
    """Sums the resident memory of all the server's processes, and kills it past the cap."""

    def __init__(self, server, cap_mb):
        self.peak_mb, self.breached = 0, threading.Event()
        self._front, self._cap_mb = psutil.Process(server.process.pid), cap_mb
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        with suppress(psutil.NoSuchProcess):
            while self.peak_mb <= self._cap_mb:
                time.sleep(WATCH_EVERY_S)
                processes = [self._front, *self._front.children(recursive=True)]
                self.peak_mb = max(self.peak_mb, sum(map(resident_mb, processes)))
            print(f"FAILED: {self.peak_mb:.0f} MB is over the cap of {self._cap_mb} MB.")
            self.breached.set()
            self._front.kill()


def resident_mb(process):
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss / 1e6
    return 0


@contextmanager
def cgroup(parent, cap_mb):
    """A host for Server that starts it in a new memory cgroup, of either version."""
    folder = parent / f"ferrule-soak-{os.getpid()}"
    folder.mkdir()
    procs = folder / "cgroup.procs"
    try:
        limit = "memory.max" if (folder / "memory.max").exists() else "memory.limit_in_bytes"
        (folder / limit).write_text(str(cap_mb * 10**6))
        join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', procs]
        yield SimpleNamespace(address="127.0.0.1", prefix=join)
    finally:
        wait_until(lambda: not procs.read_text())
        folder.rmdir()


def restarts(server):
    return int(server.metric("num_worker_restarts_total"))


def phase(title, server, known, watch, seconds, greedy_key=None, kills=False):
    """Runs the bystanders for so long, prints how it went, and says whether all was well."""
    done, waits, expected_restarts = threading.Event(), [], restarts(server)
    actors = [("bystander", lambda rng: [visit(server, known, waits, rng)])] * CLIENTS
    if greedy_key:
        actors += [(act.__name__, act) for act in Greedy(server, greedy_key, done).kinds]
    front, rounds = psutil.Process(server.process.pid), math.ceil(seconds / KILL_EVERY_S)
    print(f"{title}:")
    with ThreadPoolExecutor(len(actors)) as pool:
        try:
            counts = [
                pool.submit(repeat, name, act, random.Random(f"{title} {seed}"), done)
                for seed, (name, act) in enumerate(actors)
            ]
            for _ in range(rounds):
                if watch.breached.wait(seconds / rounds / 2):
                    return False
                if kills:
                    wait_until(lambda least=expected_restarts: restarts(server) >= least)
                    server.worker.kill()
                    expected_restarts += 1
                if watch.breached.wait(seconds / rounds / 2):
                    return False
                print(
                    f"  front end {resident_mb(front):.0f} MB, {front.num_fds()} descriptors; "
                    f"peak of all processes so far {watch.peak_mb:.0f} MB"
                )
        finally:
            done.set()
    outcomes = sum((count.result() for count in counts), Counter())
    answer(server, *known[0][:2])
    server.wait_until_idle()
    print(f"  {dict(sorted(outcomes.items()))}")
    print(f"  {restarts(server)} restarts after {expected_restarts} kills")
    for column, name in enumerate(("to a stream's first token", "in all")):
        if values := [wait[column] for wait in waits if not math.isnan(wait[column])]:
            p50, p99 = np.percentile(values, [50, 99]) * 1000
            print(f"  bystanders' wait {name}: p50 {p50:.0f} ms, p99 {p99:.0f} ms of {len(values)}")
    well = all(map(str.islower, outcomes)) and outcomes["bystander answered"] > 0
    return well and restarts(server) == expected_restarts


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("minutes", type=float, help="For all three phases together.")
    parser.add_argument("model")
    parser.add_argument("--cap-mb", type=int, default=1000, help="For all processes together.")
    parser.add_argument("--cgroup", type=Path, help="A memory cgroup in which to make one more.")
    parser.add_argument("--one-tenant", action="store_true", help="All clients share one key.")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server ends too
    options, flags = parser.parse_known_args()
    flags += ["--tenant-keys", *(f"{name}={key}" for name, key in KEYS.items())]
    greedy_key, seconds = (
        KEYS["bystanders" if options.one_tenant else "greedy"],
        options.minutes * 20,
    )
    with ExitStack() as stack:
        host = options.cgroup and stack.enter_context(cgroup(options.cgroup, options.cap_mb))
        server = stack.enter_context(Server(options.model, *flags, on=host))
        server.http.headers["Authorization"] = f"Bearer {KEYS['bystanders']}"
        watch = MemoryWatch(server, options.cap_mb)
        known = [(*each, answer(server, *each)[0]) for each in catalogue(random.Random(0))]
        well = True
        for title, key, kills in (
            ("Without greedy clients", None, False),
            ("With greedy clients", greedy_key, False),
            ("With greedy clients and kills", greedy_key, True),
        ):
            if not watch.breached.is_set():
                well &= phase(title, server, known, watch, seconds, key, kills)
    well &= not watch.breached.is_set()
    print(f"{'Passed' if well else 'FAILED'}; peak {watch.peak_mb:.0f} of {options.cap_mb} MB.")
    return not well


if __name__ == "__main__":
    sys.exit(main())
