"""A plan and a step in the types of the native BatchBuilder, which both executors use."""

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import _native
from ferrule.backends.patches import rope_positions
from ferrule.protocol.executor import NOT_FINITE
from ferrule.protocol.noise import noise_key
from ferrule.protocol.plan import Plan, Vision
from ferrule.protocol.step import NewSequence, ScheduledSequence, SequenceOutput, Step

SAME_STATE, ZERO_STATE = -1, -2  # as in csrc/ops.h


def native_limits(plan: Plan) -> tuple[_native.Limits, list[int]]:
    """The limits, and each cache group's window."""
    limits = _native.Limits(
        plan.max_running_requests,
        plan.max_batch_tokens,
        plan.logit_rows,
        plan.context_length,
        plan.pages,
        plan.gathered_rows,
        earlier_nodes(plan),
        *((plan.states.checkpoints, plan.states.kept_rows) if plan.states else ()),
    )
    if plan.vision:
        limits.image_slots, limits.image_token = plan.vision.slots, plan.vision.pad_token
    return limits, [group.window for group in plan.caches]


def earlier_nodes(plan: Plan) -> int:
    """A step also lists the nodes that its trees had before it: at most this many."""
    return plan.max_running_requests * plan.speculation.slots if plan.speculation else 0


def native_step(
    step: Step, vision: Vision | None = None
) -> tuple[list[_native.NewSequence], list[_native.ScheduledSequence]]:
    scheduled = [
        _native.ScheduledSequence(
            s.req_index,
            s.rows,
            s.pages,
            s.sample,
            s.score_from,
            s.scored,
            s.tree,
            s.tokens,
            s.checkpoints,
            s.pooled_row,
        )
        for s in step.scheduled
    ]
    admitted = [_admission(new) for new in step.new_sequences]
    for native, s in zip(scheduled, step.scheduled, strict=True) if vision else ():
        if s.image_slots:
            native.image_slots = s.image_slots
    for admission, new in zip(admitted, step.new_sequences, strict=True):
        if vision and vision.has_axes and new.request.images:
            positions = rope_positions(new.request.images, vision.token_pixels)
            admission.rope_positions = positions.ravel().tolist()
        elif new.rope_positions:
            admission.rope_positions = new.rope_positions
    return admitted, scheduled


def add_pooled(
    results: list[SequenceOutput], scheduled: list[ScheduledSequence], rows: NDArray[np.float32]
) -> None:
    """Gives each sequence that pools its logit row. No other sequence of its step has one."""
    indices = [index for index, seq in enumerate(scheduled) if seq.pooled_row is not None]
    for index, row in zip(indices, rows, strict=False):
        if np.isfinite(row).all() and not results[index].fault:
            results[index].pooled = row.tobytes()
        else:
            results[index].fault = NOT_FINITE


def _admission(new: NewSequence) -> _native.NewSequence:
    request = new.request
    s, logprobs = request.sampling, request.logprobs
    sampling = _native.Sampling(
        s.temperature,
        s.top_p,
        s.min_p,
        s.top_k,
        s.repetition_penalty,
        s.frequency_penalty,
        s.presence_penalty,
        noise_key(s.seed, new.choice),
        bool(logprobs and logprobs.original),
    )
    return _native.NewSequence(
        new.req_index,
        request.prompt.tolist() + new.output,
        len(request.prompt),
        new.cached,
        sampling,
        list(s.logit_bias),
        list(s.logit_bias.values()),
        list(request.stop_token_ids),
        request.min_new_tokens,
        logprobs.top if logprobs else None,
        logprobs.token_ids if logprobs else (),
        ZERO_STATE if new.checkpoint is None else new.checkpoint,
        new.spans,
        request.second_segment,
    )
