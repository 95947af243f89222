"""Seeded traffic in which clients compete, and the bounds that must hold for each of them."""

import random
from collections import Counter
from contextlib import contextmanager
from itertools import count

from ferrule.protocol.plan import Speculation
from ferrule.protocol.request import CacheKey, Request
from tests.simulation.executor import VOCAB
from tests.simulation.rig import Rig, make_plan

CONTEXT = 1024
MOST_WAIT = 300  # steps, for a request of 4 tokens

call_ids = count(1)


def request(rng, prompt, output, tenant="", priority=0, call_id=None):
    return Request(
        rng.choices(range(VOCAB), k=prompt),
        output,
        priority=priority,
        cache_key=CacheKey(tenant=tenant),
        call_id=call_id or next(call_ids),
    )


@contextmanager
def replay_note(function, seed):
    try:
        yield random.Random(seed)
    except Exception as error:
        error.add_note(f"To replay: tests.simulation.contention.{function.__name__}({seed})")
        raise


def contended_rig(rng, slots, pages, context=CONTEXT):
    """Pages are not counted at each turn: `traffic` does that, and these runs are long."""
    draft_rows = rng.choice([0, 0, 0, 4])
    plan = make_plan(
        pages=pages,
        page_size=16,
        max_running_requests=slots,
        max_prefill_tokens=16,
        context_length=context,
        max_batch_tokens=16 + slots + draft_rows,
        logit_rows=slots + draft_rows,
        speculation=Speculation(2, 2, 4, True, draft_rows, 8) if draft_rows else None,
    )
    rig = Rig(
        plan,
        overlap=rng.random() < 0.7,
        schedule_policy=rng.choice(["lpm", "lpm", "fcfs"]),
        disable_radix_cache=rng.random() < 0.15,
    )
    rig._check_pages = lambda: None
    return rig


def steps_to_answer(rig, sent, most=MOST_WAIT):
    client, start = rig.clients[rig.submit(sent)], rig.turns
    while not client.finish:
        rig.turn()
        assert rig.turns - start <= most, "a short request waits too long"
    return rig.turns - start


def beside_a_greedy_client(seed):
    """Short requests come, one at a time. Gives the most steps that one of them took."""
    with replay_note(beside_a_greedy_client, seed) as rng:
        rig = contended_rig(rng, rng.choice([1, 2, 4, 8]), rng.choice([64, 64, 100, 600]))
        prompt = rng.choice([4, 4, 100, 500, 1000, CONTEXT - 1])
        output = min(CONTEXT - prompt, rng.choice([1, 20, 600, 600]))
        # One call, or as many as it likes under another key, or in the background.
        kind = rng.choice(["choices", "prompts", "tenant", "background"])
        tenant, priority = ("greedy", 9) if kind == "tenant" else ("", -(kind == "background"))
        call_id = next(call_ids) if kind in ("choices", "prompts") else None
        sent = None
        for choice in range(200 if output < 600 and prompt < 500 else 12):
            if not (sent and kind == "choices"):
                sent = request(rng, prompt, output, tenant, priority, call_id)
            rig.submit(sent, choice)
        waits = []
        for _ in range(3):
            for _ in range(rng.randint(1, 90)):
                rig.turn()
            waits.append(steps_to_answer(rig, request(rng, 4, 4)))
        return max(waits)


def amid_small_requests(seed):
    """Small requests never stop. Gives the steps that one which needs the whole pool took."""
    with replay_note(amid_small_requests, seed) as rng:
        rig = contended_rig(rng, rng.choice([4, 8]), 16, context=256)
        tenant, large, start = rng.choice(["", "", "large"]), None, 20
        while not (large and large.finish):
            while len(rig.live) < 12:
                rig.submit(request(rng, rng.randint(1, 8), rng.randint(4, 16)))
            if rig.turns == start:
                large = rig.clients[rig.submit(request(rng, 245, 8, tenant))]
            rig.turn()
            assert rig.turns < 600, "a large request is starved"
        return rig.turns - start


def between_two_tenants(seed, tokens=6000):
    """Both keep the queue full, one with ten times the requests. Gives that one's share."""
    with replay_note(between_two_tenants, seed) as rng:
        rig = contended_rig(rng, rng.choice([1, 3, 4, 8]), rng.choice([24, 200]), context=256)
        shapes = [(4, 4), (4, 200), (40, 40), (120, 2), (120, 60)]
        shape = {"many": rng.choice(shapes), "few": rng.choice(shapes)}
        priorities = {"many": rng.choice([[0], [9], [0, 9]]), "few": [0]}

        def turn(wanted):
            live = Counter(rig.clients[each].request.cache_key.tenant for each in rig.live)
            for tenant, number in wanted.items():
                for _ in range(number - live[tenant]):
                    prompt, output = (rng.randint(n // 2, n) for n in shape[tenant])
                    rig.submit(request(rng, prompt, output, tenant, rng.choice(priorities[tenant])))
            rig.turn()

        # At first one of them wants little or nothing, and must not save up the rest.
        early, late = rng.sample(["many", "few"], 2)
        quiet = rng.choice([0, 1])
        while rig.served[early] < tokens // 3:
            turn({early: 12, late: quiet})
        rig.served.clear()
        while rig.served.total() < tokens:
            turn({"many": 120, "few": 12})
        share = rig.served["many"] / rig.served.total()
        assert 0.45 <= share <= 0.55, "unequal shares"
        return share
