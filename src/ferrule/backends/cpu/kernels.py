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
    tolerances = 0.03 * np.abs(expected).max((1, 2), keepdims=True)
    for name in faster:
        if (np.abs(_probe(name) - expected) <= tolerances).all():
            return name
        logger.warning("The %s kernels failed their self-test, and are not used.", name)
    return portable


def squeezes(kernels: str) -> bool:
    """Whether to hold bf16 weights in 12 bits. The results are the same either way."""
    if forced := os.environ.get(SQUEEZE_VARIABLE):
        return not is_off(forced)
    return kernels in SQUEEZING_SETS


def _probe(kernels: str) -> NDArray[np.float32]:
    """Attention and a product of each kind on fixed values, as [op, row, column]."""
    rows, width = 37, 64  # every set gets a tile of its full height, and a short one
    values = np.sin(np.arange(3 * width * width, dtype=np.float32) ** 1.5).reshape(-1, width)
    x = values[:rows].copy()
    qkv, angles = (np.zeros((rows, n * width), np.float32) for n in (3, 1))
    outs = np.zeros((5, rows, width), np.float32)
    device = _native.Device([-1])
    limits = _native.Limits(seats=1, step_rows=rows, logit_rows=1, context=rows, pages=3)
    cache = _native.Cache(layers=1, heads=1, key_dim=width, value_dim=width)
    machine = _native.Machine(device, kernels, limits, cache, outs[0], 1, np.zeros(1, np.uint64))
    weight = convert(values / 8, BF16).view(np.uint8)
    machine.norm(x, x, None, 1.0, np.ones(width, np.float32), 1e-5)
    machine.linear(qkv, x, device.pack(_native.Format.bfloat16, width, [weight]))
    machine.angles(angles, values[0, : width // 2], 1.0)
    q, k, v = np.hsplit(qkv, 3)
    machine.attention(outs[0], q, k, v, angles, 0, 1, width**-0.5, 0, False)
    machine.linear(outs[1], x, device.pack(_native.Format.bfloat12, width, [weight[:width]]))
    codes = (values[:width] * 126).astype(np.int8).view(np.uint8) & 0xFE  # never e4m3's NaN
    for out, form, bits, group, scale in [
        (outs[2], _native.Format.e4m3, 8, 32, np.float32),
        (outs[3], _native.Format.int8, 8, 32, np.float16),
        (outs[4], _native.Format.nibble, 4, 16, np.float16),
    ]:
        parts = [codes[:, : width * bits // 8].copy()]
        scales = [values[:width, : width // group].astype(scale).view(np.uint8)]
        packed = device.pack(form, width, parts, group=group, scales=scales, table=range(-8, 8))
        machine.linear(out, x, packed)
    machine.admit(0, _native.Admission([0] * rows, prompt_length=rows))
    machine.forward([_native.Run(0, rows, [0, 1, 2], False, 0, 0)])
    return outs
