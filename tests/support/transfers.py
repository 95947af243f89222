"""Stands in for the front ends of a prefill and a decode server, between two Drivers."""

import os

from msgspec.structs import replace

from ferrule.protocol.messages import Arrived, Sent


def disaggregated(prefill, decode, request):
    """The decode server's answer."""
    size, count = decode.executor.plan.transfers.page_bytes, 8
    parts, sequence_id, free = [], None, list(range(count))

    def export(report):
        for update in report.updates:
            parts.extend(os.pread(prefill.staging, size, n * size) for n in update.staging_buffers)
            prefill.scheduler.handle(Sent(update.staging_buffers))

    def take_in(report):
        nonlocal sequence_id
        free.extend(report.freed)
        for update in report.updates:
            if update.wants is not None:
                sequence_id, prompt = update.sequence_id, replace(request, max_new_tokens=0)
                prefill.run(prompt, on_report=export, exports_from=update.wants)
        if parts and free:
            buffers = [free.pop() for _ in parts[: len(free)]]
            for buffer in buffers:
                os.pwrite(decode.staging, parts.pop(0), buffer * size)
            decode.scheduler.handle(Arrived(sequence_id, buffers, complete=not parts))

    (answer,) = decode.run(request, on_report=take_in, imports=True)
    return answer
