"""Starts ranks as tasks on a Ray cluster. They call back like those of any other host."""

import logging
import math
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any

import ray
from msgspec import msgpack
from msgspec.structs import replace

from ferrule.config.settings import Settings, public_settings
from ferrule.distributed.messages import Join
from ferrule.runner.model import Model
from ferrule.utils.errors import StartError
from ferrule.utils.listening import listen

PLACEMENT_S = 20.0  # long enough for Ray to free the bundles of a worker that has just ended

Resources = Mapping[str, float]


def start_ranks(
    model: Model, ranks: range, beat: Callable[[], None]
) -> tuple[socket.socket, Callable[[], None]]:
    """Gives the socket that they will call, and a `beat` that raises StartError if one fails.

    Ray ends them when this process ends.
    """
    try:
        ray.init("auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        raise StartError(
            f"--use-ray finds no Ray cluster ({error!s:.300}); "
            "run `ray start` on this host, or set RAY_ADDRESS."
        ) from None
    host, on_gpu = ray.util.get_node_ip_address(), model.hardware.on_gpu
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    threads = model.settings.cpu_threads or _most_threads(nodes, host, ranks.stop)
    need = {"CPU": 1, "GPU": 1} if on_gpu else {"CPU": threads, "GPU": 0}
    if not _fits(nodes, host, ranks.stop, need):
        raise StartError(_shortfall(nodes, host, ranks.stop, need))
    # The first bundle stays empty. It stands for this rank, so that Ray leaves it its device.
    group = ray.util.placement_group([need | {f"node:{host}": 0.001}] + [need] * len(ranks), "PACK")
    _await_placement(group, need, min(PLACEMENT_S, model.settings.dist_timeout), beat)
    listener = listen(host, 0, "Ray's address", "--node-ip-address")
    model.settings = replace(model.settings, dist_key=secrets.token_hex(), cpu_threads=threads)
    # Ray shows a task only its own GPU. It also keeps a task's arguments, so no other key goes.
    own: dict[str, Any] = {"base_gpu_id": 0, "dist_key": model.settings.dist_key}
    public: dict[str, Any] = public_settings(model.settings)
    settings = Settings(**public | own)
    task: Any = ray.remote(num_cpus=need["CPU"], num_gpus=need["GPU"], max_retries=0, max_calls=1)
    tasks = {}
    for rank in ranks:
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, rank)
        join = Join(settings, None, rank, (0, 1), (host, listener.getsockname()[1]))
        tasks[task(_run).options(scheduling_strategy=where).remote(msgpack.encode(join))] = rank

    def check() -> None:
        beat()
        for ended in ray.wait(list(tasks), timeout=0)[0]:
            try:
                reason = ray.get(ended)
            except ray.exceptions.RayError as error:
                reason = str(error)
            raise StartError(f"Rank {tasks[ended]} ended on Ray before all had joined: {reason}")

    return listener, check


def _fits(nodes: list[Resources], host: str, ranks: int, need: dict[str, int]) -> bool:
    """A rank's bundle lies on one node, and rank 0's on this host."""

    def room(node: Resources) -> int:
        return min(int(node.get(kind, 0) // count) for kind, count in need.items() if count)

    is_room_here = any(room(node) for node in nodes if f"node:{host}" in node)
    return is_room_here and sum(map(room, nodes)) >= ranks


def _most_threads(nodes: list[Resources], host: str, ranks: int) -> int:
    largest = int(max((node.get("CPU", 0) for node in nodes), default=0))
    return next((n for n in range(largest, 0, -1) if _fits(nodes, host, ranks, {"CPU": n})), 1)


def _shortfall(nodes: list[Resources], host: str, ranks: int, need: dict[str, int]) -> str:
    kind = "GPU" if need["GPU"] else "CPU"
    total = sum(node.get(kind, 0) for node in nodes)
    each = ", ".join(_describe(node) + " (this host)" * (f"node:{host}" in node) for node in nodes)
    return (
        f"--tp-size {ranks} needs {need[kind] * ranks} {kind}s, and the Ray cluster has {total:g}. "
        f"A rank takes {_describe(need)} of one node, and the first runs on this host; the nodes "
        f"have {each}. Lower --tp-size or --cpu-threads, or start the server on a larger node."
    )


def _await_placement(
    group: Any, need: dict[str, int], timeout_s: float, beat: Callable[[], None]
) -> None:
    """Ray would keep a group pending for ever."""
    for _ in range(math.ceil(timeout_s)):
        if group.wait(1):
            return
        beat()
        state = ray.util.placement_group_table(group)["stats"]["scheduling_state"]
        if state == "INFEASIBLE":
            break
    raise StartError(
        f"Ray cannot place {group.bundle_count} ranks of {_describe(need)}: it reports {state}, "
        f"with {_describe(ray.available_resources())} free. `ray status` shows what is in use; "
        "end other jobs, or lower --tp-size or --cpu-threads."
    )


def _describe(resources: Resources) -> str:
    counts = [f"{resources[kind]:g} {kind}" for kind in ("CPU", "GPU") if resources.get(kind)]
    return " + ".join(counts) or "0 CPU"


def _run(join: bytes) -> str | None:
    """Gives the reason why the rank could not start."""
    from ferrule.distributed.follower import follow

    try:
        follow(msgpack.decode(join, type=Join), None)
    except StartError as error:
        return str(error)
    return None
