"""Seeded random plans and traffic: arrivals, aborts, faults, flushes and replays on tiny pools."""

import random

from msgspec.structs import replace

from ferrule.config.mesh import Mesh
from ferrule.protocol.plan import Speculation, Transfers
from ferrule.protocol.request import CacheKey, Logprobs, Request, Sampling
from tests.simulation.executor import VOCAB, answer
from tests.simulation.rig import Rig, make_plan


def random_caches(rng):
    """The cache groups' windows, and the count of checkpoints."""
    short, long = rng.randint(1, 6), rng.randint(7, 20)
    mixed = [(0, short), (0, long, long), (short,), (long,), (short, long), (0, 0, short)]
    windows = rng.choice(mixed) if rng.random() < 0.55 else (0,)
    return {"windows": windows, "checkpoints": rng.choice([0, 0, 0, 0, 2, 3, 12])}


def random_rig(rng, amend=lambda plan: plan):
    page_size, max_running_requests = rng.choice([1, 2, 2, 3, 4, 16]), rng.randint(1, 6)
    context_length = rng.randint(8, 48) + 3 * page_size
    max_prefill_tokens = rng.choice([1, 2, 3, 5, 8, 16, 200])
    depth, draft_rows = rng.randint(1, 5), rng.choice([0, 0, 4, 20])
    by_default = Speculation(depth, 2, 4, False, 9, 8, reserves_rows=False) if depth > 3 else None
    caches = random_caches(rng)
    transfers = Transfers(rng.randint(1, 9), 1, {}, rng.randint(1, 3) * bool(caches["checkpoints"]))
    plan = make_plan(
        **caches,
        page_size=page_size,
        max_running_requests=max_running_requests,
        max_prefill_tokens=max_prefill_tokens,
        context_length=context_length,
        max_batch_tokens=max(max_running_requests, max_prefill_tokens)
        + rng.choice([0, 1, max_running_requests])
        + draft_rows,
        logit_rows=max_running_requests + rng.choice([0, 0, 2, 20]) + draft_rows,
        speculation=Speculation(depth, 2, 4, True, draft_rows, 8) if draft_rows else by_default,
        transfers=rng.choice([None, None, transfers]),
        mesh=Mesh(ranks=4, groups=rng.choice([1, 1, 1, 1, 2, 4])),
    )
    plan = replace(plan, pages=plan.pages_to_run(context_length) + rng.choice([0, 0, 1, 3, 20]))
    rig = Rig(
        amend(plan),
        overlap=rng.random() < 0.7,
        schedule_policy=rng.choice(["lpm", "lpm", "fcfs"]),
        schedule_low_priority_values_first=rng.random() < 0.3,
        disable_radix_cache=rng.random() < 0.15,
    )
    fault_rate = rng.choice([0, 0, 0.03])
    rig.executor.fails = lambda run: rng.random() < fault_rate
    rig.executor.accepts = lambda most: rng.randint(0, most)
    rig.seconds = lambda step: rng.choice([0.0, 0.001, 0.3, 60.0])
    rig.tenants = rng.choice([[""], [""], ["a", "a", "b"], ["a", "b", "c"]])
    rig.masks.rng, rig.masks.rate = rng, rng.choice([0, 0, 0.2])
    rig.role = plan.transfers and rng.choice(["prefill", "decode"])
    return rig


def random_request(rng, rig):
    """Most prompts carry on from part of an earlier sequence, as the turns of a chat do."""
    context_length = rig.plan.context_length
    earlier = rng.choice(rig.clients) if rig.clients else None
    if earlier and rng.random() < 0.2:
        return earlier.request
    prompt = []
    if earlier and rng.random() < 0.7:
        prompt = [*earlier.request.prompt, *earlier.tokens]
        prompt = prompt[: rng.choice([len(prompt), rng.randint(0, len(prompt))])]
    fresh = rng.randint(not prompt, rng.choice([3, context_length // 2]))
    prompt = (prompt + rng.choices(range(VOCAB), k=fresh))[:context_length]
    room = context_length - len(prompt)
    prompt_start = rng.choice([None, 1, rng.randint(1, len(prompt))])
    return Request(
        prompt,
        max_new_tokens=min(room, rng.choice([0, 1, room, room, rng.randint(0, room)])),
        sampling=Sampling(seed=rng.randrange(2)),
        stop_token_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 1]))),
        logprobs=Logprobs(prompt_start=prompt_start) if rng.random() < 0.4 else None,
        priority=rng.choice([0, 0, 0, 1, -1]),
        cache_key=CacheKey(rng.choice(["", "", "", "salt"]), rng.choice(rig.tenants)),
        call_id=rng.choice([0, 0, len(rig.clients)]),
        background=bool(rig.background_share) and rng.random() < rig.background_share,
    )


def arrive(rng, rig):
    request, choice = random_request(rng, rig), rng.choice([0, 0, 1])
    transfer, role = {}, rig.role if rng.random() < 0.8 else None
    if role == "prefill":
        request = replace(request, max_new_tokens=0)
        transfer = {
            "exports_from": rng.randrange(len(rig.plan.transfer_order(len(request.prompt))))
        }
    length = len(answer(request, choice)[0])
    replayed = rng.randrange(length) if length and rng.random() < 0.15 else 0
    if role == "decode" and not replayed:
        transfer = {"imports": True}
    rig.submit(request, choice, replayed, rng.randrange(rig.plan.mesh.groups), **transfer)
    rig.seen["replay"] += replayed > 0
    rig.seen["prompt only"] += request.max_new_tokens == 0
    rig.seen["full context"] += len(request.prompt) + length == rig.plan.context_length


def abort(rng, rig):
    sequence_id = rng.randrange(len(rig.clients))
    if sequence_id not in rig.live:
        state = "ended"
    elif rig.in_flight(sequence_id):
        state = "in flight"
    else:
        state = "between steps" if rig.clients[sequence_id].turns else "waiting"
    rig.seen[f"abort {state}"] += 1
    rig.abort(sequence_id)


def simulate(seed, make_rig=random_rig):
    """Run one seed to its end, and give the count of each hard case that it met."""
    rng = random.Random(seed)
    rig = make_rig(rng)
    trainer = random.Random(-seed)
    arrivals, rate = rng.randint(4, 24), rng.choice([0.15, 0.4, 0.9])
    try:
        while len(rig.clients) < arrivals or not rig.scheduler.idle or rig.peer.busy:
            while len(rig.clients) < arrivals and rng.random() < rate:
                arrive(rng, rig)
            if rig.clients and rng.random() < 0.03:
                abort(rng, rig)
            if rng.random() < 0.02:
                rig.seen["flush"] += rig.scheduler.load.cached_pages > 0
                rig.flush()
            if trainer.random() < 0.004:
                rig.update_weights()
            rig.peer.act(rng)
            rig.turn()
        rig.run()
        staging_buffers = rig.plan.transfers.staging_buffers if rig.plan.transfers else 0
        assert (
            len(rig.peer.free) == len(rig.scheduler._transfers.staging_buffers) == staging_buffers
        ), "a staging buffer is lost"
        rig.flush()
        assert rig.scheduler.load.cached_pages == 0, "a flush left pages"
    except Exception as error:
        error.add_note(f"To replay: tests.simulation.traffic.simulate({seed})")
        raise
    return rig.seen
