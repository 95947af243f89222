"""The queue and the front end's memory are bounded, and nobody can take another's part."""

import random
from contextlib import suppress

import pytest
from msgspec.structs import replace

from ferrule.config.settings import Settings
from ferrule.engine.account import OUT_OF_MEMORY, Account
from ferrule.engine.output.state import OutputState
from ferrule.engine.output.stream import Stream
from ferrule.engine.quota import Quota
from ferrule.engine.router import DpRank
from ferrule.protocol.logprobs import PackedLogprobs, pack_logprobs
from ferrule.protocol.messages import Submit, Update
from ferrule.protocol.plan import KvLayout, Plan, Vocab
from ferrule.protocol.request import CacheKey, Logprobs
from ferrule.protocol.step import SequenceOutput, TokenLogprobs
from ferrule.scheduler.sequence import Sequence
from ferrule.utils.errors import BadRequest, Overloaded
from tests.support.service import seq_input

MIB = 2**20
SCORE = TokenLogprobs(-0.5, [(token, -1.25) for token in range(128)])


def account_of(memory_bytes, queue=8192, tenants=""):
    keys = tuple(f"{name}=key-{name}" for name in tenants)
    plan = Plan(KvLayout(), Vocab(9, 9), 1, 2**20, 4, 4, 4, 4, front_end_bytes=memory_bytes)
    return Account(Settings(model_path="", max_queued_requests=queue, tenant_keys=keys), plan)


def call(tenant="", n=1, **fields):
    first = seq_input(0, cache_key=CacheKey(tenant=tenant), **fields)
    return [replace(first, choice=choice) for choice in range(n)]


def fill(account, seq_inputs):
    """The reservations that it takes before it refuses."""
    taken = []
    with suppress(Overloaded):
        while True:
            taken.append(account.reserve(seq_inputs))
    return taken


def open_stream(account, seq_inputs):
    def end(sequences, finish):
        for sequence in sequences:
            if not sequence.finish:
                sequence.end(finish)

    sequences = [OutputState(one, n, DpRank(0, 0), None) for n, one in enumerate(seq_inputs)]
    return Stream(sequences, 1, end, account.reserve(seq_inputs)), sequences[0]


def advance(sequence, tokens, reads=False):
    scores = pack_logprobs([SCORE] * 64 if sequence.seq_input.request.logprobs else [])
    while len(sequence.tokens) < tokens and not sequence.finish:
        sequence.add(Update(0, [1] * 64, scores))
        sequence.on_change(sequence)
        if reads:
            sequence.take()


@pytest.mark.parametrize("seed", range(12))
def test_a_quota_stays_within_its_bound_and_keeps_each_share(seed):
    rng, tenants, held = random.Random(seed), "abcd"[: 1 + seed % 4], []
    quota, refusals = Quota.within(10_000, len(tenants)), 0
    for turn in range(3000):
        tenant = rng.choice(tenants[: 1 + turn // 300])  # the first has it all before others come
        size = rng.choice([5, 40, 300])
        if quota.fits(tenant, size == 5, size):
            quota.add(tenant, size == 5, size)
            held.append((tenant, size))
        else:
            refusals += 1
            assert size + sum(n for t, n in held if t == tenant) > quota.limit // len(tenants)
        if rng.random() < 0.1:
            tenant, size = held.pop(rng.randrange(len(held)))
            quota.add(tenant, size == 5, -size)
        assert quota.used == sum(size for _, size in held) <= 10_000
    assert refusals


def test_large_calls_leave_room_for_small_ones():
    memory = account_of(16 * MIB)
    prompts = fill(memory, call(prompt_tokens=60_000))
    assert 0 < len(prompts) * 60_000 * 8 < 16 * MIB
    assert len(fill(memory, call())) > 40

    queue = account_of(1024 * MIB, queue=60)
    assert len(fill(queue, call(n=64))) == 1
    assert len(fill(queue, call())) == 8
    assert len(fill(account_of(1024 * MIB, queue=60), call())) == 64


def test_what_can_never_fit_is_a_bad_request_and_choices_share_their_prompt():
    account = account_of(16 * MIB)
    with pytest.raises(BadRequest, match="--front-end-memory"):
        account.reserve(call(prompt_tokens=20_000, logprobs=Logprobs(128, prompt_start=1)))
    assert account.memory.used == account.queue.used == 0
    account.reserve(call(n=200, prompt_tokens=60_000))
    assert account.memory.used < 2 * MIB


@pytest.mark.parametrize(("memory_mib", "fields"), [(1024, {"n": 2}), (32, {"tokens": 4000})])
def test_a_tenant_may_use_all_and_another_still_gets_half(memory_mib, fields):
    account = account_of(memory_mib * MIB, queue=1000, tenants="ab")
    first = fill(account, call("a", **fields))
    second = fill(account, call("b", **fields))
    assert len(second) == len(first) // 2 > 50
    for reservation in first[len(second) :]:
        reservation.release()
        for _ in range(fields.get("n", 1)):
            reservation.sequence_ended()
    assert len(fill(account, call("a", **fields))) <= 1


async def test_unread_output_ends_only_the_calls_that_pile_it_up():
    account, heavy = account_of(64 * MIB), call(tokens=10**5, logprobs=Logprobs(128))
    calls = (heavy, heavy, heavy, call(tokens=10**5))
    opened = [open_stream(account, seq_inputs) for seq_inputs in calls]
    first, second, read, plain = (sequence for _, sequence in opened)
    advance(first, 10**5)
    assert first.finish is OUT_OF_MEMORY
    assert len(first.take().scores.data) < (64 - 2 * 4) * MIB
    advance(second, 10**5)
    assert second.finish is OUT_OF_MEMORY
    advance(read, 50_000, reads=True)
    advance(plain, 50_000)
    assert read.finish is plain.finish is None
    open_stream(account, call())[0].close()

    for stream, _ in opened * 2:
        stream.close()
    assert account.memory.used == account.growth.used == account.queue.used == 0


@pytest.mark.parametrize(("top", "tokens"), [(20, 2**17), (128, 2**15)])
async def test_a_lone_answer_may_fill_the_least_memory_before_it_is_too_long(top, tokens):
    account = account_of(64 * MIB)
    stream, sequence = open_stream(account, call(tokens=10**6, logprobs=Logprobs(top)))
    scores = pack_logprobs([replace(SCORE, top=SCORE.top[:top])]) * 64
    while not sequence.finish:
        sequence.add(Update(0, [1] * 64, scores))
        sequence.on_change(sequence)
    assert len(sequence.tokens) > tokens
    assert sequence.finish.bad_request
    assert len(sequence.take().scores.data) < 64 * MIB
    stream.close()
    assert account.memory.used == account.growth.used == 0


def test_waiting_choices_share_one_array_that_running_leaves_as_it_was():
    request = seq_input(0).request
    first, second = (Sequence(Submit(n, request, n), (0, n)) for n in range(2))
    assert first.tokens is second.tokens is request.prompt
    first.accept(SequenceOutput([7]))
    assert (len(first.tokens), len(second.tokens), len(request.prompt)) == (21, 20, 20)


@pytest.mark.parametrize("score", [TokenLogprobs(-9999.0), replace(SCORE, named=[-2.0] * 128)])
def test_packed_logprobs_come_back_as_they_were(score):
    packed = PackedLogprobs(pack_logprobs([score] * 3))
    assert (len(packed), list(packed), [*packed.chosen()]) == (3, [score] * 3, [score.logprob] * 3)
    assert len(packed.data) == 3 * (6 + 8 * len(score.top) + 4 * len(score.named))
