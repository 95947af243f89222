"""How the ranks are laid out: in copies of the model, attention groups, sets of experts, hosts."""

from typing import Literal

from msgspec import Struct

from ferrule.config.flags import quoted
from ferrule.config.peer_keys import check_rank_port, check_transfer_port
from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError


class Mesh(Struct, frozen=True):
    """Groups, sets of experts and hosts each take consecutive ranks."""

    ranks: int = 1  # of one replica
    groups: int = 1  # each has its own sequences and KV
    ep_size: int = 1
    dispatch: Literal["none", "auto", "normal", "low_latency"] = "none"
    dispatch_rows: int = 128  # the most that a rank sends in low-latency mode
    micro_batches: int = 1  # 2 under two-batch overlap
    hosts: int = 1  # under Ray, every rank counts as one
    replicas: int = 1

    @property
    def group_size(self) -> int:
        return self.ranks // self.groups

    def group(self, rank: int) -> range:
        first = rank - rank % self.group_size
        return range(first, first + self.group_size)

    def host(self, number: int) -> range:
        return even_share(self.ranks, self.hosts, number)

    def share_of_host(self, rank: int, replica: int = 0) -> tuple[int, int]:
        """A rank's number among all that run on its host, and their count."""
        each = self.ranks // self.hosts
        return replica * each + rank % each, self.replicas * each


def even_share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """One of so many parts, which begin at multiples of `unit`. None is larger than the first."""
    each, extra = divmod(-(-total // unit), parts)
    start = index * each + min(index, extra)
    return range(min(start * unit, total), min((start + each + (index < extra)) * unit, total))


def mesh_of(s: Settings) -> Mesh:
    """Raises StartError for flags that make no layout, whatever the model."""
    ranks, groups, replicas, named = s.tp_size, s.attn_dp_size, s.dp_size, "--attn-dp-size"
    if s.enable_dp_attention and groups == 1:
        groups, replicas, named = s.dp_size, 1, "--dp-size"
    dispatches = ranks > 1 and (s.moe_a2a_backend == "deepep" or s.enable_deepep_moe)
    sets = ranks if dispatches or s.enable_ep_moe else s.ep_size
    for flag, parts in {named: groups, "--ep-size": sets, "--nnodes": s.nnodes}.items():
        if ranks % parts:
            divisors = (n for n in range(1, ranks + 1) if ranks % n == 0)
            near = min(divisors, key=lambda n: abs(n - parts))
            raise StartError(
                f"{flag} {parts} must divide --tp-size {ranks}, which counts all the ranks; "
                f"use {flag} {near}, or --tp-size {-(-ranks // parts) * parts}."
            )
    if s.enable_two_batch_overlap and not (dispatches or groups > 1):
        raise StartError(
            "--enable-two-batch-overlap needs rows that travel between ranks: "
            "add --moe-a2a-backend deepep or --enable-dp-attention, with --tp-size 2 or more."
        )
    _check_hosts(s, replicas)
    return Mesh(
        ranks,
        groups,
        sets,
        s.deepep_mode if dispatches else "none",
        s.deepep_max_dispatch_tokens,
        1 + s.enable_two_batch_overlap,
        ranks if s.use_ray else s.nnodes,
        replicas,
    )


def rendezvous_address(s: Settings) -> tuple[str, int]:
    host, _, port = (s.dist_init_addr or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        given = f", not {quoted(s.dist_init_addr)}" if s.dist_init_addr else ""
        raise StartError(
            f"--nnodes {s.nnodes} needs host 0's HOST:PORT as --dist-init-addr{given}."
        )
    return host.strip("[]"), int(port)


def _check_hosts(s: Settings, replicas: int) -> None:
    if s.node_rank >= s.nnodes:
        raise StartError(f"--node-rank {s.node_rank} must be below --nnodes {s.nnodes}.")
    if s.nnodes > 1 and not s.use_ray:
        check_rank_port(s, rendezvous_address(s)[0])
    check_transfer_port(s)
    if replicas > 1 and (s.nnodes > 1 or s.use_ray):
        raise StartError(
            f"--dp-size {replicas} makes copies on one host, so it does not combine with "
            f"{'--use-ray' if s.use_ray else '--nnodes'}; add --enable-dp-attention, or put a "
            "router in front of several servers."
        )
