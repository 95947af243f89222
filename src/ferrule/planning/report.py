"""A Plan as `ferrule plan --json` and /server_info show it. Users' programs read these keys."""

from typing import Any

from ferrule.protocol.plan import Plan


def describe(plan: Plan) -> dict[str, Any]:
    limits = {
        "kv_tokens": (plan.kv.tokens_in(plan.usable_pages), "pages"),
        "context_length": (plan.context_length, "context_length"),
        "running_requests": (plan.max_running_requests, "max_running_requests"),
        "step_tokens": (plan.max_batch_tokens, "max_batch_tokens"),
        "prefill_tokens": (plan.max_prefill_tokens, "max_prefill_tokens"),
        "logit_rows": (plan.logit_rows, "logit_rows"),
        "front_end_bytes": (plan.front_end_bytes, "front_end_bytes"),
    }
    if plan.max_span_tokens:
        limits["span_tokens"] = (plan.max_span_tokens, "max_span_tokens")
    if plan.vision:
        limits["image_tokens"] = (plan.vision.max_tokens, "image_tokens")
        limits["image_slots"] = (plan.vision.slots, "image_tokens")
    if plan.states:
        limits["checkpoints"] = (plan.states.checkpoints, "checkpoints")
    if plan.adapters:
        limits["adapters"] = (plan.adapters.loaded, "adapters")
        limits["adapter_slots"] = (plan.adapters.slots, "adapter_slots")
        limits["adapter_rank"] = (plan.adapters.rank, "adapter_rank")
    if tiers := plan.tiers:
        limits["host_cache_bytes"] = (tiers.host_bytes, "host_cache")
        if tiers.storage_bytes:
            limits["storage_bytes"] = (tiers.storage_bytes, "storage")
    if plan.graph_rows:
        limits["graph_rows"] = (plan.graph_rows[-1], "graph_rows")
    if plan.gathered_rows:
        limits["gathered_tokens"] = (plan.gathered_rows, "max_batch_tokens")
    mesh = plan.mesh
    return {
        "mesh": {
            "replicas": mesh.replicas,
            "tp_size": mesh.ranks,
            "attn_dp_size": mesh.groups,
            "ep_size": mesh.ep_size,
            "nnodes": mesh.hosts,
        },
        "memory_bytes": plan.memory_bytes,
        "kv_dtype": plan.kv.element,
        "kv_token_bytes": plan.kv.token_bytes,
        "page_size": plan.kv.page_size,
        "page_bytes": plan.kv.page_bytes,
        "caches": _caches(plan),
        "pooling": plan.pooling and {"mode": plan.pooling.mode, "width": plan.pooling.width},
        "captured_token_bytes": {kind: 2 * width for kind, (_, width) in plan.captures.items()},
        "full_context_sequences": _full_context_sequences(plan),
        "limits": {k: {"value": n, "set_by": plan.set_by[key]} for k, (n, key) in limits.items()},
    }


def _caches(plan: Plan) -> list[dict[str, Any]]:
    caches = [
        {
            "kind": "window" if group.window else "full",
            "layers": [spec.layer for spec in group.specs],
            "window": group.window or None,
            "token_bytes": plan.kv.bytes_of(*group.specs),
        }
        for group in plan.caches
    ]
    if states := plan.states:
        layers = [spec.layer for spec in states.specs]
        sizes = {"sequence_bytes": states.entry_bytes, "checkpoints": states.checkpoints}
        caches.append({"kind": "recurrent", "layers": layers, **sizes})
    return [cache for cache in caches if cache["layers"]]


def _full_context_sequences(plan: Plan) -> int:
    """How many the pool holds at once, when one is in its prefill and the others decode."""
    others = plan.usable_pages - plan.pages_to_run(plan.context_length)
    return 1 + others // plan.pages_to_run(plan.context_length, rows=1)
