"""The largest tree that a sequence may draft, from the flags and the device."""

from ferrule.config.settings import Settings
from ferrule.protocol.plan import KvLayout, Speculation

TOP_K = 4
MODEL_DEPTH = 8


def plan_trees(
    settings: Settings,
    on_gpu: bool,
    max_running_requests: int,
    draft_kv: KvLayout | None,
    most_rows: int,
) -> Speculation | None:
    if settings.speculative_algorithm == "NONE":
        return None
    steps, top = settings.speculative_num_steps, settings.speculative_eagle_topk
    tokens = settings.speculative_num_draft_tokens
    fixed = bool(steps or top or tokens)
    nodes = (tokens or (32 if on_gpu else 16)) - 1
    top_k = top or (1 if steps and not tokens else TOP_K)
    depth = steps or (min(nodes, MODEL_DEPTH) if draft_kv else nodes)
    if top_k == 1:
        nodes = depth
    # Beyond `knee` rows a step is bound by arithmetic, and a node costs as much as a token.
    rows, knee = (512, 128) if on_gpu else (128 if fixed else 31, 8)
    slots = Speculation(depth, top_k, nodes, fixed, rows, knee, draft_kv).slots
    rows = min(max(slots, min(rows, max_running_requests * slots)), most_rows)
    # The default's n-grams take nothing from the plan, so they cannot lower any of its limits.
    reserves_rows = fixed or draft_kv is not None or settings.speculative_algorithm != "AUTO"
    return Speculation(depth, top_k, nodes, fixed, rows, knee, draft_kv, reserves_rows)
