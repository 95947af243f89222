"""Which of a program's linears take LoRA adapters."""

from collections.abc import Collection

from ferrule.program.ops import Linear
from ferrule.program.parameters import Weight
from ferrule.program.program import Program

# SGLang's names for linears that it fuses, each with the name of one part here.
_FUSED = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj"}


def adapted_weights(program: Program, targets: Collection[str] = ("all",)) -> list[Weight]:
    """Those with a part whose module's name ends in a target. All their parts then take adapters.

    The embedding, the head, routers, routed experts and latent attention's expansion take none.
    """
    endings = tuple(
        f".{name}" for target in targets for name in {target, _FUSED.get(target, target)}
    )
    linears = (op for op in program.ops if isinstance(op, Linear))
    weights = dict.fromkeys(op.weight for op in linears if program.rows_of(op.out) != "logit")
    return [
        weight
        for weight in weights
        if weight.role == "hidden"
        and ("all" in targets or any(f".{part.module}".endswith(endings) for part in weight.parts))
    ]
