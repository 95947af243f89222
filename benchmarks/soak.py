"""Mixed traffic, bad requests and disconnects for a long time, with a killed worker each minute.

Every answer must be, to the bit, what the request got alone at the start. Run it from the checkout,
with the test tools: python -m benchmarks.soak MINUTES MODEL [FLAGS of ferrule serve]
"""

import itertools
import random
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.crowd import seeded
from tests.support.server import Server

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
    reply = server.post(route, **body)
    last = reply[-1] if body.get("stream") else reply
    return last.get("choices") or (last["text"], last["meta_info"]["output_token_logprobs"])


def visit(server, rng, known):
    """Does one thing that a client might, and says how it went."""
    route, body, expected = rng.choice(known)
    match rng.choices(["ask", "bad", "leave", "half", "watch"], [14, 2, 2, 1, 1])[0]:
        case "ask":
            return "answered" if answer(server, route, body) == expected else "WRONG"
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


def client(server, seed, known, done, outcomes):
    rng = random.Random(seed)
    while not done.wait(rng.expovariate(1 / MEAN_PAUSE_S)):
        try:
            outcomes[visit(server, rng, known)] += 1
        except Exception as error:
            outcomes[f"LOST {error!r:.200}"] += 1


def sizes(process):
    return f"{process.memory_info().rss / 1e6:.1f} MB, {process.num_fds()} descriptors"


def main(minutes, model, *flags):
    done, outcomes = threading.Event(), [Counter() for _ in range(CLIENTS)]
    with Server(model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        known = [(*each, answer(server, *each)) for each in catalogue(random.Random(0))]
        front = psutil.Process(server.process.pid)
        try:
            for seed, own in enumerate(outcomes):
                pool.submit(client, server, seed, known, done, own)
            for minute in range(1, int(minutes) + 1):
                time.sleep(60)
                print(f"{minute}: front {sizes(front)}; worker {sizes(server.worker)}", flush=True)
                server.worker.kill()
        finally:
            done.set()
        pool.shutdown()
        answer(server, *known[0][:2])
        server.wait_until_idle()
        restarts = server.metric("num_worker_restarts_total")
    total = sum(outcomes, Counter())
    print(f"{restarts:.0f} restarts; {dict(total)}")
    return restarts != int(minutes) or not all(map(str.islower, total))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
