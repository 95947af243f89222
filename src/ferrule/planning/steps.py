"""The most that one attention group may put into a step."""

from typing import NamedTuple

from ferrule.config.mesh import Mesh
from ferrule.config.settings import Settings
from ferrule.planning import gpu
from ferrule.planning.trees import plan_trees
from ferrule.protocol.plan import KvLayout, Speculation

SEATS = 256
# A larger chunk is no faster on a CPU, and its activations fall out of the cache.
PREFILL_ROWS = 1024
# Enough rows for prompt logprobs to keep the matrix unit busy.
LEAST_LOGIT_ROWS = 64
MOST_ROWS = 2**19


class StepLimits(NamedTuple):
    """These become the Plan's fields of the same names."""

    seats: int
    step_rows: int
    prefill_rows: int
    logit_rows: int
    speculation: Speculation | None
    set_by: dict[str, str]


def step_limits(
    settings: Settings, mesh: Mesh, gpu_bytes: int, has_experts: bool, draft_kv: KvLayout | None
) -> StepLimits:
    """The flags count over all groups. `gpu_bytes` is 0 on a CPU."""
    usual = gpu.limits(gpu_bytes) if gpu_bytes else (SEATS, PREFILL_ROWS)
    set_by = {"seats": "--max-running-requests", "prefill_rows": "--chunked-prefill-size"}
    seats = settings.max_running_requests or usual[0] * mesh.groups
    prefill_rows = settings.chunked_prefill_size or usual[1]
    if prefill_rows < 0:
        prefill_rows, set_by["prefill_rows"] = settings.max_prefill_tokens, "--max-prefill-tokens"
    seats, prefill_rows = (min(-(-n // mesh.groups), MOST_ROWS) for n in (seats, prefill_rows))
    set_by["step_rows"] = f"{set_by['seats']} and {set_by['prefill_rows']}"
    set_by["logit_rows"] = set_by["seats"]

    # Each of a group's ranks dispatches its share of the rows: of prompts, drafts and all.
    capped = has_experts and mesh.dispatch == "low_latency"
    most = mesh.dispatch_rows * mesh.group_size if capped else 3 * MOST_ROWS
    trees = plan_trees(settings, bool(gpu_bytes), seats, draft_kv, most // 2)
    draft_rows = trees.rows if trees else 0
    if trees:
        for limit in ("step_rows", "logit_rows"):
            set_by[limit] += ", with the drafts"
    room = most - draft_rows
    # Where there is room, every running sequence can decode beside a full chunk of prompt.
    wanted = {"seats": seats, "prefill_rows": prefill_rows, "step_rows": seats + prefill_rows}
    set_by |= {name: "--deepep-max-dispatch-tokens" for name, n in wanted.items() if n > room}
    seats, prefill_rows, step_rows = (min(n, room) for n in wanted.values())
    logit_rows = max(seats, LEAST_LOGIT_ROWS) + draft_rows
    return StepLimits(seats, step_rows + draft_rows, prefill_rows, logit_rows, trees, set_by)
