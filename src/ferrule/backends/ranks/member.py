"""What every rank does, the first one too: it joins the transport, loads, and obeys orders."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.model import Model
from ferrule.backends.ranks.exchange import Exchanger
from ferrule.backends.ranks.messages import Answer, Follow, Forward, Order, Sample
from ferrule.backends.ranks.transport import Arrays
from ferrule.core.executor import Masks
from ferrule.core.plan import Plan


def shares_memory(model: Model) -> bool:
    return model.mesh.hosts == 1 and not model.device


def by_memory(model: Model, plan: Plan, rank: int, boxes: int) -> Exchanger:
    from ferrule.backends.cpu.mailboxes import SharedMemory

    return Exchanger(plan.mesh, rank, SharedMemory(boxes, plan, rank), Arrays(), _experts(model))


def by_network(model: Model, plan: Plan, rank: int, store: Any, host: str) -> Exchanger:
    from ferrule.backends.torch.distributed import Distributed, RingExchanger, Tensors

    place = model.device.place if model.device else None
    arrays = Tensors(place) if place else Arrays()
    rings = model.hardware.on_gpu and not model.settings.enable_deterministic_inference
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
        if isinstance(order, Follow):
            answer = Answer(runner.follow(order.nodes, _masks(order.masks)))
        else:
            answer = Answer([], 0, *runner.guess(order.top))
        return lambda: answer


def _masks(masks: dict[int, bytes]) -> Masks:
    return {index: np.frombuffer(mask, np.int32) for index, mask in masks.items()}


def _experts(model: Model) -> int:
    return max(program.experts for program in model.programs)
