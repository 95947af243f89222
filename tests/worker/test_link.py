"""Messages cross the link whole, and a wait on it ends when it should."""

import random
import socket
import subprocess
import sys
import threading
from itertools import pairwise

import pytest

from ferrule.protocol.messages import Abort, Event, Flush, Submit
from ferrule.protocol.request import Logprobs, Request, Sampling
from ferrule.utils.channel import frame
from ferrule.worker.link import FrameReader, Link, frame_events

SAMPLING = Sampling(logit_bias={7: -100.0}, temperature=0.1, seed=2**64 - 1)
EVENTS = [
    Submit(1, Request([1, 2], 3, SAMPLING, frozenset([2]), logprobs=Logprobs(token_ids=(4,)))),
    Flush(),
    Submit(2, Request(list(range(300_000)), 0), 3, [9]),  # larger than a socket's buffer
    Abort(1),
]


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, Link(theirs)


@pytest.mark.parametrize("seed", range(5))
def test_messages_survive_any_cutting(seed):
    rng = random.Random(seed)
    data = b"".join(map(frame, EVENTS))
    cuts = sorted({0, len(data), *rng.sample(range(200), 100), *rng.sample(range(len(data)), 50)})
    reader = FrameReader(Event)
    pieces = [data[start:end] for start, end in pairwise(cuts)]
    assert [message for piece in pieces for message in reader.feed(piece)] == EVENTS


def test_a_wait_lasts_until_a_message_is_whole(ends):
    ours, link = ends
    assert link.receive(wait=False) == []
    threading.Thread(target=ours.sendall, args=[frame(EVENTS[2])]).start()
    assert link.receive(wait=True) == [EVENTS[2]]


def test_a_requests_choices_cross_as_one_copy(ends):
    ours, link = ends
    first, second = Request(list(range(1000)), 1), Request([5], 1)
    events = [Submit(n, first, n, [n]) for n in range(50)]
    events += [Abort(1), Submit(50, second), Submit(51, second, 1)]
    assert len(frame_events(events)) < 2 * len(frame(events[0]))
    ours.sendall(frame_events(events))
    got = link.receive(wait=True)
    assert got == events
    assert got[0].request is got[49].request


def test_a_prompt_crosses_as_int32_and_is_shared_with_a_choice_that_comes_later(ends):
    ours, link = ends
    request = Request(range(100_000, 110_000), 1, call_id=7)
    other = Request(range(10_000), 1, call_id=7)
    events = [Submit(0, request), Submit(1, other), Submit(2, request, 1)]
    assert len(frame_events(events[:1])) < 4 * 10_000 + 100
    ours.sendall(frame_events(events))
    got = link.receive(wait=True)
    assert got == events
    assert got[0].request.prompt is got[2].request.prompt


def test_long_prompts_are_read_together_and_not_one_a_step(ends, monkeypatch):
    monkeypatch.setattr("ferrule.worker.link.FRAME_WAIT_S", 60)
    ours, link = ends
    data = frame_events(EVENTS[2:])
    ours.sendall(data[:99])
    threading.Timer(0.01, ours.sendall, [data[99:]]).start()
    assert link.receive(wait=False)[0] == EVENTS[2]


def test_waking_never_blocks_and_ends_the_next_wait(ends):
    _, link = ends
    for _ in range(10_000):
        link.wake()
    assert link.receive(wait=True) == []


def test_a_closed_link_ends_a_wait(ends):
    ours, link = ends
    ours.close()
    with pytest.raises(ConnectionError):
        link.receive(wait=True)


def test_the_worker_imports_nothing_heavy_before_it_is_needed():
    heavy = "{'tokenizers', 'llguidance', 'jinja2', 'huggingface_hub', 'asyncio', 'torch'}"
    code = f"import sys, ferrule.worker.__main__; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
