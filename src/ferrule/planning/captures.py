"""Plans what trainers read: where it lies in a slot's hidden state, and the memory to read it."""

from msgspec.structs import replace

from ferrule.program import ops
from ferrule.program.captures import routed_layers
from ferrule.program.program import Program
from ferrule.protocol.plan import CAPTURE_PAGES, Plan
from ferrule.protocol.request import CaptureKind


def with_captures(plan: Plan, program: Program) -> Plan:
    captures: dict[CaptureKind, tuple[int, int]] = {}
    for op in program.ops:
        if isinstance(op, ops.StoreHidden) and op.capture:
            offset, width = captures.get(op.capture, (op.offset, 0))
            captures[op.capture] = offset, width + op.out.width
    if not captures:
        return plan
    layers = routed_layers(program) if "routed_experts" in captures else ()
    memory = plan.memory_bytes | {"captures": CAPTURE_PAGES * plan.page_hidden_bytes}
    return replace(plan, captures=captures, routed_layers=layers, memory_bytes=memory)
