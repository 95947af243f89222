"""What several ranks add to the plan, and which layouts a model allows."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ferrule.config.mesh import Mesh, mesh_of
from ferrule.config.settings import Settings
from ferrule.program.ops import Exchange, Experts, Linear, Program
from ferrule.protocol.plan import Plan
from ferrule.utils.errors import StartError

BOXES = 3
"""Exchanges in flight at once: the choices of experts, and the two halves of the rows."""
FP32_MOVES = ("reduce", "assemble", "announce")  # of an embedding, logits and choices


def check_layout(programs: Sequence[Program], settings: Settings) -> None:
    """Raises StartError, naming the nearest layout that works, if a rank would have no work."""
    mesh = mesh_of(settings)
    counts = [count for program in programs for count in _divisibles(program)]

    def obstacle(m: Mesh) -> str | None:
        mlp = m.ranks if m.dispatch == "none" else m.group_size
        ranks = {"heads": m.group_size, "mlp": mlp, "experts": m.expert_sets}
        ranks["expert"] = m.ranks // m.expert_sets
        unfit = (
            f"{ranks[by]} ranks cannot share {n} {what}" for by, n, what in counts if ranks[by] > n
        )
        return next(unfit, None)

    if reason := obstacle(mesh):
        near = next(other for other in _neighbours(mesh) if not obstacle(other))
        groups = (
            "--dp-size"
            if settings.enable_dp_attention and settings.attn_dp_size == 1
            else "--attn-dp-size"
        )
        flags = f"--tp-size {near.ranks}"
        flags += f" {groups} {near.groups}" * (near.groups != mesh.groups)
        flags += f" --ep-size {near.expert_sets}" * (near.expert_sets != mesh.expert_sets)
        flags += f" --nnodes {math.gcd(near.ranks, settings.nnodes)}" * bool(
            near.ranks % settings.nnodes
        )
        raise StartError(f"{reason}; the nearest layout that works is {flags}.")


def sums_in_rings(settings: Settings, on_gpu: bool) -> bool:
    """Whether ranks add up with the library's all-reduce, and not in rank order."""
    return on_gpu and not settings.enable_deterministic_inference


def rank_rows(mesh: Mesh, step_rows: int) -> int:
    """The most of its group's rows that one rank answers for, in one half."""
    return -(-step_rows // (mesh.group_size * mesh.halves))


def box_bytes(
    programs: Sequence[Program], plan: Plan, element_bytes: int, rings: bool
) -> tuple[int, int]:
    """The most that a rank sends, and receives, in one exchange. With `rings`, sums use no box."""
    mesh, step, logit = plan.mesh, plan.step_rows, plan.logit_rows
    ops = [op for program in programs for op in program.ops]
    own, size, ranks = rank_rows(mesh, step), mesh.group_size, mesh.ranks
    mixtures = [op for op in ops if isinstance(op, Experts)]
    top_k = max((op.out.heads for op in mixtures), default=1)
    held = max((len(op.down.held) for op in mixtures), default=1)
    sent_and_received = {
        "reduce": (0, 0) if rings else (step, step * size),
        "assemble": (logit, logit * size),
        "rejoin": (own * mesh.halves, own * mesh.halves * size),
        "spread": (own, own * ranks),
        "scatter": (own * ranks, own * ranks),
        "announce": (own * mesh.halves, own * mesh.halves * ranks),
        "dispatch": (own * min(top_k, ranks), own * ranks),
        "give_back": (own * ranks * min(top_k, held), own * top_k),
    }
    sent = received = 0
    for op in ops:
        if isinstance(op, Exchange) and op.move in sent_and_received:
            row_bytes = op.x.head_dim * (4 if op.move in FP32_MOVES else element_bytes)
            out, into = sent_and_received[op.move]
            sent, received = max(sent, out * row_bytes), max(received, into * row_bytes)
    return -(-sent // 64) * 64, -(-received // 64) * 64


def _divisibles(program: Program) -> Iterator[tuple[str, int, str]]:
    """For each thing that is split: what it is split by, its size, and its name."""
    yield "heads", program.attentions[0].q.heads, "attention heads"
    yield "heads", program.logits.width, "tokens"
    for width in {op.out.width for op in program.ops if isinstance(op, Linear) and op.gate}:
        yield "mlp", width, "columns of an MLP"
    for width in {op.inner.head_dim for op in program.ops if isinstance(op, Experts)}:
        yield "experts", program.experts, "experts"
        yield "expert", width, "columns of an expert"


def _neighbours(mesh: Mesh) -> Iterator[Mesh]:
    """Those that keep the most ranks come first."""
    for ranks in range(mesh.ranks, 0, -1):
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        sets = divisors if mesh.dispatch == "none" else [ranks]
        pairs = [(groups, count) for groups in divisors for count in sets]
        pairs.sort(key=lambda pair: abs(pair[0] - mesh.groups) + abs(pair[1] - mesh.expert_sets))
        yield from (replace(mesh, ranks=ranks, groups=g, expert_sets=e) for g, e in pairs)
