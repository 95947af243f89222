"""Checks what a request asks to have captured: hidden states and routed experts."""

from ferrule.engine.input.generate_input import GenerateInput
from ferrule.protocol.plan import Plan
from ferrule.protocol.request import Capture, CaptureKind
from ferrule.utils.errors import BadRequest


def captures_of(one: GenerateInput, prompt_tokens: int, plan: Plan) -> tuple[Capture, ...]:
    def width(kind: CaptureKind) -> int:
        if kind not in plan.captures:
            flag = f"--enable-return-{kind.replace('_', '-')}"
            raise BadRequest(f"This needs a server that was started with {flag}.", f"return_{kind}")
        return plan.captures[kind][1]

    captures = []
    if one.return_hidden_states:
        last_only = one.return_hidden_states == "last"
        start = prompt_tokens - 1 if last_only else 0
        captures.append(Capture("hidden_states", start, width("hidden_states"), last_only))
    if one.return_routed_experts:
        if (start := one.routed_experts_start) > prompt_tokens:
            message = f"{start} is past the end of the prompt, which has {prompt_tokens} tokens."
            raise BadRequest(message, "routed_experts_start_len")
        captures.append(Capture("routed_experts", start, width("routed_experts")))
    return tuple(captures)
