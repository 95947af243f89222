"""Times a chat on an idle server, and then beside a running batch.

    python -m benchmarks.beside_batch MODEL [--chats 16] [flags for the server]

Every prompt is new, so none is cached. A step's time is the mean pause between the batch's tokens.
"""

import argparse
import json
import random
import tempfile
import time
from statistics import median

from tests.support.server import Server, wait_until

CHAT = "/v1/chat/completions"
WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "window", "bread"]
rng = random.Random(0)


def body(words, tokens):
    messages = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=words))}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 1}


def chat(server):
    """Seconds to its first token, and for each later one."""
    time.sleep(rng.uniform(0.3, 0.9))  # so that it arrives at any point of a step
    asked = body(40, 24) | {"stream": True, "cache_salt": str(rng.random())}
    began_s = time.perf_counter()
    with server.http.stream("POST", CHAT, json=asked) as reply:
        first_s, *_, last_s = [time.perf_counter() for line in reply.iter_lines() if line]
    return first_s - began_s, (last_s - first_s) / (asked["max_tokens"] - 1)


def report(name, server, count):
    firsts, laters = zip(*(chat(server) for _ in range(count)), strict=True)
    first = f"first token {1e3 * median(firsts):.0f} ms, at most {1e3 * max(firsts):.0f}"
    print(f"{name}: {first}; later ones {1e3 * median(laters):.1f} ms", flush=True)


def step_s(server):
    def totals():
        return [server.metric(f"inter_token_latency_seconds_{part}") for part in ("sum", "count")]

    time.sleep(3)
    before = totals()
    time.sleep(4)
    seconds, tokens = (now - then for now, then in zip(totals(), before, strict=True))
    return seconds / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--chats", type=int, default=16)
    args, flags = parser.parse_known_args()
    rows = (
        {"custom_id": str(n), "method": "POST", "url": CHAT, "body": body(100, 64)}
        for n in range(5000)
    )
    data = "\n".join(map(json.dumps, rows)).encode()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(args.model, "--file-storage-path", folder, *flags) as server,
    ):
        report("idle", server, args.chats // 2)
        client = server.openai()
        file = client.files.create(file=("rows.jsonl", data), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        wait_until(lambda: server.metric("num_running_reqs"))
        print(f"a step of the batch: {1e3 * step_s(server):.0f} ms", flush=True)
        report("beside it", server, args.chats)
        assert server.metric("num_queue_reqs"), "the batch has ended too soon"


if __name__ == "__main__":
    main()
