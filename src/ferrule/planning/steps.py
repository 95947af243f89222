"""The most that one attention group may put into a step."""

from typing import NamedTuple

from ferrule.config.mesh import Mesh
from ferrule.config.settings import Settings
from ferrule.planning import gpu
from ferrule.planning.trees import plan_trees
from ferrule.protocol.plan import KvLayout, Speculation
from ferrule.utils.errors import StartError

MAX_RUNNING_REQUESTS = 256
# A larger chunk is no faster on a CPU, and its activations fall out of the cache.
MAX_PREFILL_TOKENS = 1024
# Enough rows for prompt logprobs to keep the matrix unit busy.
LEAST_LOGIT_ROWS = 64
MOST_ROWS = 2**19


class StepLimits(NamedTuple):
    """These become the Plan's fields of the same names."""

    max_running_requests: int
    max_batch_tokens: int
    max_prefill_tokens: int
    logit_rows: int
    speculation: Speculation | None
    set_by: dict[str, str]
    max_span_tokens: int


def step_limits(
    settings: Settings,
    mesh: Mesh,
    gpu_bytes: int,
    has_experts: bool,
    draft_kv: KvLayout | None,
    span: int = 0,
    pools: bool = False,
) -> StepLimits:
    """The flags count over all groups. `gpu_bytes` is 0 on a CPU. No step cuts a `span`."""
    usual = gpu.limits(gpu_bytes) if gpu_bytes else (MAX_RUNNING_REQUESTS, MAX_PREFILL_TOKENS)
    set_by = {
        "max_running_requests": "--max-running-requests",
        "max_prefill_tokens": "--chunked-prefill-size",
    }
    running = settings.max_running_requests or usual[0] * mesh.groups
    prefill = settings.chunked_prefill_size or usual[1]
    if prefill < 0:
        prefill, set_by["max_prefill_tokens"] = settings.max_prefill_tokens, "--max-prefill-tokens"
    running, prefill = (min(-(-n // mesh.groups), MOST_ROWS) for n in (running, prefill))
    set_by["max_batch_tokens"] = " and ".join(set_by.values())
    set_by["logit_rows"] = set_by["max_running_requests"]

    # Each of a group's ranks dispatches its share of the rows: of prompts, drafts and all.
    capped = has_experts and mesh.dispatch == "low_latency"
    most = mesh.dispatch_rows * mesh.group_size if capped else 3 * MOST_ROWS
    trees = plan_trees(settings, bool(gpu_bytes), running, draft_kv, most // 2)
    draft_rows = trees.reserved_rows if trees else 0
    if draft_rows:
        for limit in ("max_batch_tokens", "logit_rows"):
            set_by[limit] += ", with the drafts"
    room = most - draft_rows
    # Where there is room, every running sequence can decode beside a full chunk of prompt.
    wanted = {
        "max_running_requests": running,
        "max_prefill_tokens": prefill,
        "max_batch_tokens": running + max(prefill, span),
    }
    set_by |= {name: "--deepep-max-dispatch-tokens" for name, n in wanted.items() if n > room}
    running, prefill, batch = (min(n, room) for n in wanted.values())
    if span and batch < running + span:
        raise StartError(
            f"This model computes up to {span:,} tokens in one piece, and a step has room for "
            f"{batch - running:,}; raise --deepep-max-dispatch-tokens or lower --context-length."
        )
    if span > prefill:
        set_by["max_batch_tokens"] = "--max-running-requests and the longest span"
    # Prompt logprobs need a logit row for each row of a span.
    logit_rows = max(running + (0 if pools else span), LEAST_LOGIT_ROWS) + draft_rows
    return StepLimits(running, batch + draft_rows, prefill, logit_rows, trees, set_by, span)
