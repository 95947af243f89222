"""Writes batch inputs, and reads what comes of them."""

import json
import random
from pathlib import Path

SMALLEST = Path(__file__).parents[1] / "released" / "model"  # 288 tokens, and a context of 160


def row(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def sampled_rows(count, max_tokens=24):
    """They differ in length, so that they end out of order; every other one has a seed."""
    rng = random.Random(count)
    return [
        row(
            f"row-{n}",
            prompt=f"{rng.choice(['First', 'Second']) * 14} {n}",
            max_tokens=rng.randint(1, max_tokens),
            seed=n if n % 2 else None,
            ignore_eos=True,
            logprobs=1,
        )
        for n in range(count)
    ]


def as_jsonl(rows):
    """Rows that are bytes are written as they are."""
    return b"".join((r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in rows)


def results_in(data):
    return [json.loads(line) for line in data.decode().splitlines()]


def answers(results):
    """All that must repeat: not the ids, the times and the counts of cached tokens."""
    return [(one["custom_id"], one["response"]["body"]["choices"]) for one in results]
