"""Each row reads its own picture's features, however few slots there are, and nobody starves."""

import random

import pytest
from msgspec.structs import replace

from ferrule.config.options import settings_from
from ferrule.protocol.messages import Abort, Flush, Submit
from ferrule.protocol.plan import Vision
from ferrule.protocol.request import CacheKey, PromptImage, Request
from ferrule.protocol.step import SequenceOutput, StepOutput
from ferrule.scheduler.scheduler import Scheduler
from tests.simulation.rig import make_plan

MOST = 12
VISION = Vision(MOST, False, 1, slots=2 * MOST, width=1, op_work=((1, 0), (2, 1), (1, 0)))


def random_request(rng):
    prompt, images = [], []
    for _ in range(rng.randrange(4)):
        prompt += [1] * rng.randrange(4)
        size = rng.choice([3, 7, MOST])
        digest = bytes([size, rng.randrange(3)])
        images.append(PromptImage(digest, len(prompt), size, 1, size, bytes(3 * size)))
        prompt += [2] * size
    prompt += [1] * rng.randint(not prompt, 9)
    key = CacheKey(tenant=rng.choice("ab"))
    return Request(prompt, rng.randint(1, 20), cache_key=key, images=tuple(images))


class Features:
    """What an executor's slots hold, and the checks that it would make."""

    def __init__(self):
        self.slots, self.sequences, self.image, self.next_op = {}, {}, None, 0

    def run(self, step):
        for encode in step.encodes:
            if encode.image:
                self.image, self.next_op = encode.image, 0
            assert encode.first_op == self.next_op < encode.end_op
            self.next_op = encode.end_op
            self.slots |= {slot: (self.image.digest, n) for n, slot in enumerate(encode.slots)}
        self.sequences |= {new.req_index: [new.request, new.cached] for new in step.new_sequences}
        for seq in step.scheduled:
            request, start = self.sequences[seq.req_index]
            self.sequences[seq.req_index][1] += seq.rows
            own = {i.start + n: (i.digest, n) for i in request.images for n in range(i.length)}
            found = [self.slots.get(slot) for slot in seq.image_slots or [-1] * seq.rows]
            assert found == [own.get(start + row) for row in range(seq.rows)]
        return [SequenceOutput([3] * seq.sample) for seq in step.scheduled]


@pytest.mark.parametrize("seed", range(30))
def test_pictures_in_a_crowded_pool(seed):
    rng, windows, span = random.Random(seed), (0, 8)[: 1 + seed % 2], MOST * (seed % 3 == 0)
    limits = {"max_batch_tokens": 8 + MOST, "logit_rows": 8 + MOST, "max_span_tokens": span}
    pool = {"pages": 24 * len(windows), "windows": windows, "context_length": 80}
    plan = make_plan(max_prefill_tokens=8, vision=VISION, **limits, **pool)
    settings = settings_from({"model_path": "none", "disable_radix_cache": seed % 5 == 0})
    scheduler, features, running = Scheduler(plan, settings), Features(), None
    events = [Submit(number, random_request(rng)) for number in range(24)]
    for event in events[::2] if seed % 4 == 3 else ():
        event.request = replace(event.request, background=True)
    for event in [Flush(), *map(Abort, range(4))]:
        events.insert(rng.randrange(8, len(events)), event)

    while events or not scheduler.idle:
        if events:
            scheduler.handle(events.pop(0))
        step = scheduler.next_step()
        assert step or running or scheduler.idle, "It is stuck."
        if running:
            scheduler.commit(running)
        running = step and StepOutput(features.run(step), 0.1, None, rng.choice([0.01, 0.3, 3]))

    assert scheduler.load.encoded_images > 4
    assert scheduler.load.used_pages == 0


def test_a_batch_s_picture_does_not_keep_the_tower_from_a_chat_s():
    plan = make_plan(vision=VISION)
    scheduler, features = Scheduler(plan, settings_from({"model_path": "none"})), Features()
    for number, background in enumerate([True, False]):
        image = PromptImage(bytes([number]), 0, 3, 1, 3, bytes(9))
        scheduler.handle(
            Submit(number, Request([2] * 3, 1, background=background, images=(image,)))
        )
        step = scheduler.next_step()
        scheduler.commit(StepOutput(features.run(step), 0.1, None, 3))

        assert [(encode.image, encode.end_op) for encode in step.encodes] == [(image, 1)]
