"""What LoRA adds to the plan."""

from ferrule.config.lora import uses_lora
from ferrule.config.settings import Settings
from ferrule.program.lora import adapted_weights
from ferrule.program.program import Program
from ferrule.protocol.plan import KV_ELEMENT_BYTES, Adapters, Plan

USUAL_RANK = 64  # where no adapter at the start says what is needed
SPARE_ADAPTERS = 8  # beside those at the start, unless --max-host-loras is given
ADAPTERS_SET_BY = {
    "adapters": "--max-host-loras",
    "adapter_slots": "--max-device-loras",
    "adapter_rank": "--max-lora-rank",
}


def plan_adapters(settings: Settings) -> Adapters | None:
    if not uses_lora(settings):
        return None
    loaded = settings.max_host_loras or len(settings.lora_paths) + SPARE_ADAPTERS
    rank, targets = settings.max_lora_rank or USUAL_RANK, settings.lora_target_modules or ("all",)
    return Adapters(loaded, min(settings.max_device_loras, loaded), rank, targets)


def adapter_bytes(placed: Program, plan: Plan, on_torch: bool, on_gpu: bool) -> int:
    """The adapters at the highest rank, and what a step computes of their terms."""
    assert plan.adapters
    adapters, weights = plan.adapters, adapted_weights(placed, plan.adapters.targets)
    # The native kernels pad A's rank, and both ends of each part of B, to 16 rows.
    sides = sum(len(w.parts) * (len(w.held.columns) + 32) + w.rows for w in weights)
    rank = -(-adapters.rank // 16) * 16
    shrunk = plan.most_rows * rank * max((len(w.parts) for w in weights), default=0)
    if not on_torch:  # A slot only points to a loaded adapter.
        return 2 * adapters.loaded * rank * sides + 4 * shrunk
    copies = adapters.slots + (0 if on_gpu else adapters.loaded)
    terms = plan.most_rows * max((w.rows for w in weights), default=0)
    return KV_ELEMENT_BYTES[placed.dtype] * (copies * rank * sides + shrunk + terms)
