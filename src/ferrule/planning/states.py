"""Sizes the pool of recurrent state, which may limit how many sequences run at once."""

from msgspec.structs import replace

from ferrule.config.settings import Settings
from ferrule.program.cache import RecurrentState
from ferrule.program.program import Program
from ferrule.protocol.plan import Plan, StatePool
from ferrule.utils.errors import StartError

# A running sequence has its newest checkpoint, and one that a step is writing.
CHECKPOINTS_EACH = 2
# Unless a flag asks for more. Small states would otherwise take memory that KV makes better use of.
MOST_CHECKPOINTS = 4096


def replay_bytes(placed: Program, plan: Plan) -> int:
    """Each recurrence's inputs, for every node that a step can verify."""
    widths = (value.width for op in placed.recurrences for value in op.inputs)
    return 4 * _kept_rows(plan) * sum(widths)


def with_states(
    plan: Plan, specs: tuple[RecurrentState, ...], settings: Settings, room_bytes: int
) -> Plan:
    """The pool gets `room_bytes`, unless --max-mamba-cache-size counts its entries."""
    entry_bytes, wanted = StatePool(specs, 0).entry_bytes, plan.max_running_requests
    each = CHECKPOINTS_EACH if plan.transfers or not settings.disable_radix_cache else 0
    least = 1 + CHECKPOINTS_EACH
    if asked := settings.max_mamba_cache_size:
        entries, reason = asked // plan.mesh.groups, "--max-mamba-cache-size"
        if entries < least:
            raise StartError(
                f"--max-mamba-cache-size {asked} is too small: each attention group needs a live "
                f"state and two checkpoints, so use at least {least * plan.mesh.groups}."
            )
    else:
        useful = max(each * wanted, _useful_checkpoints(plan, settings), CHECKPOINTS_EACH)
        entries, reason = min(
            (max(least, room_bytes // entry_bytes), "--mamba-full-memory-ratio"),
            (wanted + useful, "the most that is of use"),
        )
    running = min(wanted, entries // (1 + each), entries - CHECKPOINTS_EACH)
    set_by = plan.set_by | {"checkpoints": reason}
    if running < wanted:
        set_by["max_running_requests"] = f"the memory for recurrent state ({reason})"
    return replace(
        plan,
        states=StatePool(specs, entries - running, _kept_rows(plan)),
        max_running_requests=running,
        set_by=set_by,
        memory_bytes=plan.memory_bytes | {"states": entries * entry_bytes},
    )


def _kept_rows(plan: Plan) -> int:
    return min(plan.speculation.rows, plan.max_batch_tokens) if plan.speculation else 0


def _useful_checkpoints(plan: Plan, settings: Settings) -> int:
    """A cached checkpoint lies at the end of a cached page."""
    if settings.disable_radix_cache:
        return 0
    tokens = settings.max_total_tokens
    return min(MOST_CHECKPOINTS, plan.kv.pages_for(tokens)) if tokens else MOST_CHECKPOINTS
