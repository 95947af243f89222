"""What this machine can do at best, as our plainest kernels show it."""

from dataclasses import dataclass

import numpy as np

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.packing import pack
from ferrule.weights.floats import BF16
from ferrule.weights.forms import Form, Matrix

STREAM_BYTES = 2**29  # well past any cache that a few cores share
DEPTH = 1024
ROUNDS = 12


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    float_ops_per_s: float
    integer_ops_per_s: float


def measure_limits(device: _native.Device, kernels: str) -> Limits:
    """One row through a huge fp32 matrix; then many rows through matrices that fit the cache."""

    def best_seconds(rows: int, outputs: int, matrix: Matrix) -> float:
        x, out = np.ones((rows, DEPTH), np.float32), np.zeros((rows, outputs), np.float32)
        limits = _native.Limits(1, rows, 1, rows, pages=1)
        heartbeat = np.zeros(1, np.uint64)
        cpu_model = _native.CpuModel(device, kernels, limits, [0], 0, out, 1, heartbeat)
        weight = pack(device, matrix)
        for _ in range(ROUNDS):
            cpu_model.linear(out, x, weight)
        seq = _native.ScheduledSequence(0, rows, [0] * -(-rows // 16), False, 0, 0)
        cpu_model.forward([_native.NewSequence(0, [0] * rows, rows)], [seq])
        return min(cpu_model.op_seconds())

    rng = np.random.default_rng(0)
    # Distinct values: a hypervisor may back equal pages with one frame, which then sits in cache.
    stream = rng.random((STREAM_BYTES // 4 // DEPTH, DEPTH), np.float32)
    rows, outputs = 96, 4096
    floats = np.zeros((outputs, DEPTH), BF16)
    scales = np.ones((outputs, DEPTH // 32), np.float32)
    integers = Form("int8", 32).hold(DEPTH, np.zeros((outputs, DEPTH), np.uint8), scales)
    operations = 2 * rows * outputs * DEPTH
    return Limits(
        STREAM_BYTES / best_seconds(1, len(stream), Matrix([stream])),
        operations / best_seconds(rows, outputs, Matrix([floats])),
        operations / best_seconds(rows, outputs, Matrix([integers])),
    )
