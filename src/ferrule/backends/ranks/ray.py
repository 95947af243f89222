"""Starts ranks as tasks on a Ray cluster. They call back like those of any other host."""

import logging
import secrets
import socket
from typing import Any

import ray
from msgspec import msgpack
from msgspec.structs import replace

from ferrule.backends.model import Model
from ferrule.backends.ranks.messages import Join
from ferrule.core.errors import StartError
from ferrule.core.listening import listen


def start_ranks(model: Model, ranks: range) -> socket.socket:
    """Gives the socket that they will call. Ray ends them when this process ends."""
    try:
        ray.init("auto", logging_level=logging.WARNING)
    except ConnectionError:
        raise StartError(
            "--use-ray finds no Ray cluster; run `ray start` on this host, or set RAY_ADDRESS."
        ) from None
    total, kind = ray.cluster_resources(), "GPU" if model.hardware.on_gpu else "CPU"
    threads = model.settings.cpu_threads or max(1, int(total.get("CPU", 0)) // ranks.stop)
    need = {"CPU": 1 if model.hardware.on_gpu else threads, "GPU": int(model.hardware.on_gpu)}
    if total.get(kind, 0) < need[kind] * ranks.stop:
        raise StartError(
            f"--tp-size {ranks.stop} needs {need[kind] * ranks.stop} {kind}s, "
            f"and the Ray cluster has {total.get(kind, 0):g}."
        )
    host = ray.util.get_node_ip_address()
    # The first bundle stays empty. It stands for this rank, so that Ray leaves it its device.
    group = ray.util.placement_group([need | {f"node:{host}": 0.001}] + [need] * len(ranks), "PACK")
    listener = listen(host, 0, "Ray's address", "--node-ip-address")
    model.settings = replace(model.settings, dist_key=secrets.token_hex(), cpu_threads=threads)
    task: Any = ray.remote(num_cpus=need["CPU"], num_gpus=need["GPU"], max_retries=0, max_calls=1)
    for rank in ranks:
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, rank)
        settings = replace(model.settings, base_gpu_id=0)  # Ray shows a task only its own GPU.
        join = Join(settings, None, rank, (0, 1), (host, listener.getsockname()[1]))
        task(_run).options(scheduling_strategy=where).remote(msgpack.encode(join))
    return listener


def _run(join: bytes) -> None:
    from ferrule.backends.ranks.follower import follow

    try:
        follow(msgpack.decode(join, type=Join), None)
    except StartError as error:
        logging.getLogger("ferrule").error("%s", error)  # Ray shows it in the server's log.
