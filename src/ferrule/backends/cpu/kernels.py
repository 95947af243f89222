"""Picks the kernel set: the fastest that this CPU has and that passes a self-test."""

import logging
import os

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import _native
from ferrule.core.errors import StartError
from ferrule.core.flags import is_off
from ferrule.weights.floats import BF16, convert

logger = logging.getLogger("ferrule")

FORCE_VARIABLE = "FERRULE_KERNELS"
SQUEEZE_VARIABLE = "FERRULE_SQUEEZE"
# Those on which 12-bit weights were measured to decode faster.
SQUEEZING_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2")


def choose_kernels() -> str:
    names = _native.kernel_sets()
    if forced := os.environ.get(FORCE_VARIABLE):
        if forced not in names:
            raise StartError(f"{FORCE_VARIABLE}={forced!r:.40}: this CPU runs {', '.join(names)}.")
        names = [forced, names[-1]]
    *faster, portable = names
    expected = _probe(portable)
    for name in faster:
        if np.allclose(_probe(name), expected, rtol=0, atol=0.03 * np.abs(expected).max()):
            return name
        logger.warning("The %s kernels failed their self-test, and are not used.", name)
    return portable


def squeezes(kernels: str) -> bool:
    """Whether to hold bf16 weights in 12 bits. The results are the same either way."""
    if forced := os.environ.get(SQUEEZE_VARIABLE):
        return not is_off(forced)
    return kernels in SQUEEZING_SETS


def _probe(kernels: str) -> NDArray[np.float32]:
    """A norm, a product and attention on fixed values, in well under a millisecond."""
    rows, width = 37, 64
    values = np.sin(np.arange(3 * width * width, dtype=np.float32) ** 1.5).reshape(-1, width)
    x = values[:rows].copy()
    qkv, out, angles = (np.zeros((rows, n * width), np.float32) for n in (3, 1, 1))
    device = _native.Device([-1])
    limits = _native.Limits(seats=1, step_rows=rows, logit_rows=1, context=rows, pages=3)
    cache = _native.Cache(layers=1, heads=1, key_dim=width, value_dim=width)
    machine = _native.Machine(device, kernels, limits, cache, out, 1, np.zeros(1, np.uint64))
    weight = convert(values / 8, BF16).view(np.uint8)
    machine.norm(x, x, None, 1.0, np.ones(width, np.float32), 1e-5)
    machine.linear(qkv, x, device.pack(_native.Format.bfloat16, width, [weight]))
    machine.angles(angles, values[0, : width // 2], 1.0)
    q, k, v = np.hsplit(qkv, 3)
    machine.attention(out, q, k, v, angles, 0, 1, width**-0.5, 0, False)
    machine.admit(0, _native.Admission([0] * rows, prompt_length=rows))
    machine.forward([_native.Run(0, rows, [0, 1, 2], False, 0, 0)])
    return out
