"""Rank 0's start: it brings the other ranks together, and makes one plan for all."""

import logging
import os
import socket
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ferrule.config.mesh import rendezvous_address
from ferrule.distributed import rendezvous
from ferrule.distributed.executor import DistributedExecutor
from ferrule.distributed.followers import Followers, OnLoss, spawn_rank
from ferrule.distributed.messages import Go, Hello, Join, ToLeader
from ferrule.distributed.rank_worker import (
    RankWorker,
    connect_by_memory,
    connect_by_network,
    shares_memory,
)
from ferrule.runner.model import Model
from ferrule.utils.listening import listen
from ferrule.utils.system import anonymous_file

logger = logging.getLogger("ferrule")


def lead(
    model: Model,
    tokenizer_size: int | None,
    heartbeat: NDArray[np.uint64],
    on_loss: OnLoss | None,
    staging: int,
) -> DistributedExecutor:
    """Without `on_loss`, the loss of a rank fails the step that needs it."""

    def beat() -> None:
        heartbeat[0] += 1

    followers, boxes = Followers(), anonymous_file(0)
    try:
        hellos, host = _gather(model, followers, boxes, beat)
        plan = model.plan(_least_memory(model, hellos), tokenizer_size)
        if shares_memory(model):
            communicator = connect_by_memory(model, plan, 0, boxes)
            followers.send(followers.channels, Go(plan, None))
            followers.watch(beat, on_loss or (lambda *_: communicator.transport.close()))
        else:
            from ferrule.backends.torch.distributed import open_store, reach_store

            # The store takes no key. Gloo needs it only to connect, so on CPUs the ranks hold
            # clients alone, and its port closes when this function returns. NCCL goes on using it.
            server = open_store(host)
            store = server if model.hardware.on_gpu else reach_store(host, server.port)
            followers.send(followers.channels, Go(plan, (host, server.port)))
            followers.watch(beat, on_loss or (lambda *_: None))
            communicator = connect_by_network(model, plan, 0, store, host)
        rank_worker = RankWorker(model, plan, communicator, heartbeat)
        followers.await_loading()
        return DistributedExecutor(rank_worker, followers, model.draft_tokens, staging)
    except BaseException:
        followers.close()
        raise
    finally:
        os.close(boxes)


def _least_memory(model: Model, hellos: list[Hello]) -> int:
    """What every rank can count on: its GPU, or its share of what its host's first rank saw."""
    if model.hardware.on_gpu:
        return min(hello.memory_bytes for hello in hellos)
    ranks = Counter(hello.host for hello in hellos)
    free = {hello.host: hello.memory_bytes for hello in reversed(hellos)}
    return min(free[host] // (count * model.mesh.replicas) for host, count in ranks.items())


def _gather(
    model: Model, followers: Followers, boxes: int, beat: Callable[[], None]
) -> tuple[list[Hello], str]:
    """Every rank's Hello, and the address at which the others reach this one."""
    mesh, settings, host = model.mesh, model.settings, "127.0.0.1"
    near, far = mesh.host(0)[1:], range(mesh.host(0).stop, mesh.ranks)
    for rank in near:
        share = model.share[0] + rank, model.share[1]
        join = Join(settings, str(model.folder), rank, share, boxes=boxes, weights=model.weights)
        followers.processes[rank], followers.channels[rank] = spawn_rank(join, ToLeader)
    hellos = [Hello(0, socket.gethostname(), model.hardware.memory_bytes, {})]
    if far:
        rendezvous.need_cluster("torch", *["ray"] * settings.use_ray)
        if settings.use_ray:
            from ferrule.distributed.ray import start_ranks

            listener, beat = start_ranks(model, far, beat)
        else:
            listener = listen(*rendezvous_address(settings), "--dist-init-addr", "--dist-init-addr")
            address = settings.dist_init_addr
            logger.info("Awaiting %d ranks of other hosts on %s.", len(far), address)
        with listener:
            joined = rendezvous.admit(listener, model, far, beat)
        for rank, (channel, hello) in joined.items():
            followers.channels[rank], host = channel, channel.socket.getsockname()[0]
            hellos.append(hello)
    return hellos + [followers.receive(rank) for rank in near], host
