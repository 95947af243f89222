"""What this machine can do at best, as bare loops show it (csrc/kernels/peaks.h)."""

from dataclasses import dataclass

from ferrule.backends.cpu import _native
from ferrule.utils.system import free_memory_bytes

# The stream that is read must be far larger than the caches, which grow with the cores.
STREAM_BYTES = 2**30
THREADS_PER_STREAM = 16


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    float_ops_per_s: float
    integer_ops_per_s: float


def measure_limits(device: _native.Device, kernels: str) -> Limits:
    """On all of the device's threads, with the instructions that this kernel set multiplies by."""
    wanted = STREAM_BYTES * -(-device.threads // THREADS_PER_STREAM)
    bytes_per_s = device.read_rate(kernels, min(wanted, free_memory_bytes() // 2))
    return Limits(bytes_per_s, *device.arithmetic_rates(kernels))
