"""What every rank does, the first one too: it joins the transport, loads, and obeys orders."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.collectives import Exchanger
from ferrule.backends.transport import Arrays
from ferrule.distributed.messages import (
    Answer,
    Follow,
    Forward,
    Order,
    Read,
    Refit,
    Sample,
    Write,
)
from ferrule.planning.placement import share_heads
from ferrule.planning.ranks import sums_in_rings
from ferrule.protocol.executor import Image, Masks
from ferrule.protocol.plan import Plan
from ferrule.runner.model import Model


def shares_memory(model: Model) -> bool:
    return model.mesh.hosts == 1 and not model.device


def by_memory(model: Model, plan: Plan, rank: int, boxes: int) -> Exchanger:
    from ferrule.backends.cpu.mailboxes import SharedMemory

    return Exchanger(plan.mesh, rank, SharedMemory(boxes, plan, rank), Arrays(), _experts(model))


def by_network(model: Model, plan: Plan, rank: int, store: Any, host: str) -> Exchanger:
    from ferrule.backends.torch.distributed import Distributed, RingExchanger, Tensors

    place = model.device.place if model.device else None
    arrays = Tensors(place) if place else Arrays()
    rings = sums_in_rings(model.settings, model.hardware.on_gpu)
    transport = Distributed(plan, rank, store, host, place)
    return (RingExchanger if rings else Exchanger)(
        plan.mesh, rank, transport, arrays, _experts(model)
    )


class Member:
    def __init__(
        self, model: Model, plan: Plan, exchanger: Exchanger, heartbeat: NDArray[np.uint64]
    ) -> None:
        self.exchanger = exchanger
        self.runners = model.start(plan, heartbeat, exchanger)
        first, size = model.programs[0].attentions[0], plan.mesh.group_size
        shares = (share_heads(first.q.heads, first.k.heads, size, rank)[1] for rank in range(size))
        self.kv_heads = [slice(own.start, own.stop) for own in shares]  # of each rank in a group

    def obey(self, order: Order) -> Callable[[], Answer] | None:
        """Call the result to wait for the answer."""
        runner = self.runners[order.model]
        if isinstance(order, Forward):
            self.exchanger.begin(order.rows)
            if order.step.runs:
                runner.forward(order.step)
            else:
                runner.idle()
            return None
        if isinstance(order, Sample):
            outcome = runner.sample(_masks(order.masks))
            return lambda: Answer((done := outcome()).results, done.seconds)
        if isinstance(order, Write):
            runner.write_pages(
                [(page, image_of(runner.plan, *data)) for page, *data in order.images]
            )
            return None
        if isinstance(order, Read):
            sizes = runner.plan.kv.page_bytes, runner.plan.page_state_bytes
            images = [image_of(runner.plan, *map(bytearray, sizes)) for _ in order.pages]
            runner.read_pages(list(zip(order.pages, images, strict=True)))
            answer = Answer(images=[(kv.tobytes(), states.tobytes()) for kv, states in images])
        elif isinstance(order, Refit):
            answer = Answer(enough=runner.resize(order.change))
        elif isinstance(order, Follow):
            answer = Answer(runner.follow(order.nodes, _masks(order.masks)))
        else:
            columns, logprobs = runner.guess(order.top)
            answer = Answer(columns=columns, logprobs=logprobs)
        return lambda: answer


def image_of(plan: Plan, kv: bytes | bytearray, states: bytes | bytearray) -> Image:
    """Of as many KV heads as there are bytes for."""
    head_bytes = plan.kv.page_bytes // (plan.kv.layers * plan.kv.heads)
    heads = np.frombuffer(kv, np.uint8).reshape(plan.kv.layers, -1, head_bytes)
    return Image(heads, np.frombuffer(states, np.uint8))


def _masks(masks: dict[int, bytes]) -> Masks:
    return {index: np.frombuffer(mask, np.int32) for index, mask in masks.items()}


def _experts(model: Model) -> int:
    return max(program.experts for program in model.programs)
