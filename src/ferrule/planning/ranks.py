"""What several ranks add to the plan, and which layouts a model allows."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ferrule.config.mesh import Mesh, mesh_of
from ferrule.config.settings import Settings
from ferrule.program.ops import Collective, Experts, Linear
from ferrule.program.program import Program
from ferrule.program.splits import Column, HeadSplit, VocabParallel
from ferrule.protocol.plan import Plan
from ferrule.utils.errors import StartError

BOXES = 3
"""Collectives that may be open at once: one for the chosen experts, and one a micro-batch."""
FP32_KINDS = ("all_reduce", "all_gather_columns", "announce")  # of an embedding, logits and choices


def check_layout(programs: Sequence[Program], settings: Settings) -> None:
    """Raises StartError, naming the nearest layout that works, if a rank would have no work."""
    mesh = mesh_of(settings)
    counts = [count for program in programs for count in _divisibles(program)]

    def obstacle(m: Mesh) -> str | None:
        mlp = m.ranks if m.dispatch == "none" else m.group_size
        ranks = {"heads": m.group_size, "mlp": mlp, "experts": m.ep_size}
        ranks["expert"] = m.ranks // m.ep_size
        unfit = (
            f"{ranks[by]} ranks cannot share {n} {what}" for by, n, what in counts if ranks[by] > n
        )
        return next(unfit, None)

    if reason := obstacle(mesh):
        near = next(other for other in _neighbours(mesh) if not obstacle(other))
        by_dp_size = settings.enable_dp_attention and settings.attn_dp_size == 1
        groups = "--dp-size" if by_dp_size else "--attn-dp-size"
        flags = f"--tp-size {near.ranks}"
        flags += f" {groups} {near.groups}" * (near.groups != mesh.groups)
        flags += f" --ep-size {near.ep_size}" * (near.ep_size != mesh.ep_size)
        if near.ranks % settings.nnodes:
            flags += f" --nnodes {math.gcd(near.ranks, settings.nnodes)}"
        raise StartError(f"{reason}; the nearest layout that works is {flags}.")


def sums_in_rings(settings: Settings, on_gpu: bool) -> bool:
    """Whether ranks add up with the library's all-reduce, and not in rank order."""
    return on_gpu and not settings.enable_deterministic_inference


def rank_rows(mesh: Mesh, max_batch_tokens: int) -> int:
    """The most of its group's rows that one rank owns in one micro-batch."""
    return -(-max_batch_tokens // (mesh.group_size * mesh.micro_batches))


def box_bytes(
    programs: Sequence[Program], plan: Plan, element_bytes: int, rings: bool
) -> tuple[int, int]:
    """The most that a rank sends and receives in a collective. With `rings`, sums use no box."""
    mesh, step, logit = plan.mesh, plan.max_batch_tokens, plan.logit_rows
    ops = [op for program in programs for op in program.ops]
    own, size, ranks = rank_rows(mesh, step), mesh.group_size, mesh.ranks
    mixtures = [op for op in ops if isinstance(op, Experts)]
    top_k = max((op.out.heads for op in mixtures), default=1)
    held = max((len(op.down.held) for op in mixtures), default=1)
    sent_and_received = {
        "all_reduce": (0, 0) if rings else (step, step * size),
        "all_gather_columns": (logit, logit * size),
        "all_gather_rows": (own * mesh.micro_batches, own * mesh.micro_batches * size),
        "spread": (own, own * ranks),
        "scatter": (own * ranks, own * ranks),
        "announce": (own * mesh.micro_batches, own * mesh.micro_batches * ranks),
        "dispatch": (own * min(top_k, ranks), own * ranks),
        "give_back": (own * ranks * min(top_k, held), own * top_k),
    }
    sent = received = 0
    for op in ops:
        if isinstance(op, Collective) and op.kind in sent_and_received:
            row_bytes = op.x.head_dim * (4 if op.kind in FP32_KINDS else element_bytes)
            out, into = sent_and_received[op.kind]
            sent, received = max(sent, out * row_bytes), max(received, into * row_bytes)
    return -(-sent // 64) * 64, -(-received // 64) * 64


def _divisibles(program: Program) -> Iterator[tuple[str, int, str]]:
    """For each thing that is split: what it is split by, its size, and its name."""
    for heads in {op.q.heads for op in program.attentions}:
        yield "heads", heads, "attention heads"
    weights = [op.weight for op in program.ops if isinstance(op, Linear)]
    parts = [(part.split, len(w.row_ids) or part.rows) for w in weights for part in w.parts]
    for split, rows in dict.fromkeys(parts):
        if isinstance(split, HeadSplit):
            yield "heads", split.heads, "heads"
        elif split == VocabParallel():
            yield "heads", rows, "tokens"
        elif split == Column():
            yield "mlp", rows, "columns of an MLP"
    for width in {op.inner.head_dim for op in program.ops if isinstance(op, Experts)}:
        yield "experts", program.experts, "experts"
        yield "expert", width, "columns of an expert"


def _neighbours(mesh: Mesh) -> Iterator[Mesh]:
    """Those that keep the most ranks come first."""
    for ranks in range(mesh.ranks, 0, -1):
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        sets = divisors if mesh.dispatch == "none" else [ranks]
        pairs = [(groups, count) for groups in divisors for count in sets]
        pairs.sort(key=lambda pair: abs(pair[0] - mesh.groups) + abs(pair[1] - mesh.ep_size))
        yield from (replace(mesh, ranks=ranks, groups=g, ep_size=e) for g, e in pairs)
