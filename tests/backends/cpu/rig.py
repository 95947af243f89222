"""A native CpuModel around buffers that a test fills by hand."""

import ml_dtypes
import numpy as np
import pytest

from ferrule.backends.cpu import _native

every_kernel_set = pytest.mark.parametrize("kernels", _native.kernel_sets())


def to_bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


class Rig:
    def __init__(
        self, kernels, rows=64, threads=2, vocab=8, page_bytes=0, pages=64, windows=(0,), **limits
    ):
        self.rows, self.admitted, self.kernels = rows, {}, kernels
        self.device = _native.Device([-1] * threads)
        self.logits = np.zeros((rows, vocab), np.float32)
        limits = _native.Limits(
            max_running_requests=rows,
            max_batch_tokens=rows,
            logit_rows=rows,
            context=4096,
            pages=pages,
            **limits,
        )
        self.cpu_model = _native.CpuModel(
            self.device,
            kernels,
            limits,
            windows,
            page_bytes,
            self.logits,
            vocab,
            np.zeros(1, np.uint64),
        )

    def buffer(self, width):
        """Full of NaN, so that a value that was never written shows."""
        return np.full((self.rows, width), np.nan, np.float32)

    def admit(self, length, cached=0, req_index=0, **options):
        """With the next step."""
        fields = {"tokens": [0] * length, "prompt_length": length, "cached": cached} | options
        self.admitted[req_index] = _native.NewSequence(req_index, **fields)

    def forward(self, *scheduled):
        self.cpu_model.forward(list(self.admitted.values()), list(scheduled))
        self.admitted.clear()

    def step(self, *scheduled, masks=None):
        self.forward(*scheduled)
        return self.cpu_model.sample(masks or {})

    def run_rows(self, count):
        self.admit(count)
        return self.step(run(count, range(-(-count // 16))))


def run(rows, pages=(), req_index=0, sample=False, score_from=0, scored=0, tree=()):
    return _native.ScheduledSequence(
        req_index, rows, list(pages), sample, score_from, scored, list(tree)
    )
