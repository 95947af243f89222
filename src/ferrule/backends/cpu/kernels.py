"""Chooses the kernel set: the fastest that this CPU has and that passes a self-test."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.packing import pack
from ferrule.config.flags import is_off
from ferrule.utils.errors import StartError
from ferrule.weights.blocks import BLOCK_TYPES, Blocks
from ferrule.weights.floats import BF16, DTYPES, convert
from ferrule.weights.forms import CODE_BITS, Form, Matrix

logger = logging.getLogger("ferrule")

FORCE_VARIABLE = "FERRULE_KERNELS"
BF12_VARIABLE = "FERRULE_SQUEEZE"
# Those on which 12-bit weights were measured to decode faster.
BF12_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2")

# Every set gets tiles of its full height and a short one, and rows enough to expand a panel first.
PROBE_ROWS = 67
PROBE_WIDTH = 64  # of a head, and of each product's outputs
PROBE_DEPTH = 3 * PROBE_WIDTH  # a product's inputs, so that its sums cross several spans
QUANTIZED_FORMS = (
    *(Form("e4m3", 32), Form("int8", 32), Form("e2m1", 16)),
    *(Form("bent4", 32), Form("int4", 32)),
    *(Form("int4", 16, zeros=True), Form("int4", 64, zeros=True)),
)
PROBED_BLOCKS = ("Q8_0", "Q2_K", "Q5_K", "Q6_K")  # Each ends in another kernel.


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
        found = _probe(name)
        close = (np.abs(found - expected) <= tolerances).all()
        # An answer must not depend on what else runs, so a row alone must give the same bits.
        if close and found.tobytes() == _probe(name, max_batch_tokens=1).tobytes():
            return name
        logger.warning("The %s kernels failed their self-test, and are not used.", name)
    return portable


def packs_bf12(kernels: str) -> bool:
    """Whether to hold bf16 weights in 12 bits. The results are the same either way."""
    if forced := os.environ.get(BF12_VARIABLE):
        return not is_off(forced)
    return kernels in BF12_SETS


def _probe(kernels: str, max_batch_tokens: int = PROBE_ROWS) -> NDArray[np.float32]:
    """Attention and a product in each weight format on fixed values, as [op, row, column]."""
    rows, width, depth = PROBE_ROWS, PROBE_WIDTH, PROBE_DEPTH
    values = np.sin(np.arange(depth * depth, dtype=np.float32) ** 1.5).reshape(-1, depth)
    device = _native.Device([-1])
    formats = _formats(values[-width:])
    weights = [pack(device, Matrix([part]), False, bf12, kernels) for part, bf12 in formats]
    x, qkv, angles = (np.zeros((rows, n), np.float32) for n in (depth, 3 * width, width))
    outs = np.zeros((1 + len(weights), rows, width), np.float32)
    pages = list(range(-(-rows // 16)))
    limits = _native.Limits(
        max_running_requests=1, max_batch_tokens=rows, logit_rows=1, context=rows, pages=len(pages)
    )
    cache = _native.Cache(group=0, offset=0, heads=1, key_dim=width, value_dim=width)
    page_bytes, heartbeat = 16 * 2 * width * 2, np.zeros(1, np.uint64)  # keys and values, as bf16
    cpu_model = _native.CpuModel(device, kernels, limits, [0], page_bytes, outs[0], 1, heartbeat)
    cpu_model.norm(x, x, None, 1.0, np.ones(depth, np.float32), 1e-5)
    cpu_model.linear(qkv, x, pack(device, Matrix([convert(values / 14, BF16)])))
    cpu_model.angles(angles, values[0, : width // 2], 1.0)
    q, k, v = np.hsplit(qkv, 3)
    cpu_model.attention(outs[0], q, k, v, angles, cache, 1, width**-0.5, 0, False)
    for out, weight in zip(outs[1:], weights, strict=True):
        cpu_model.linear(out, x, weight)
    admitted = [_native.NewSequence(0, [0] * rows, prompt_length=rows)]
    steps = []
    for first in range(0, rows, max_batch_tokens):
        x[:max_batch_tokens] = values[first : first + max_batch_tokens]
        seq = _native.ScheduledSequence(0, max_batch_tokens, pages, False, 0, 0)
        cpu_model.forward(admitted, [seq])
        admitted, pages = [], []
        cpu_model.sample({})
        steps.append(outs[:, :max_batch_tokens].copy())
    return np.concatenate(steps, axis=1)


def _formats(values: NDArray[np.float32]) -> Iterator[tuple[Any, bool]]:
    """A matrix for each reader that the kernels have, and whether to pack it as bf12."""
    yield from ((convert(values, dtype), False) for dtype in DTYPES.values())
    yield convert(values, BF16), True
    columns = values.shape[1]
    codes = (values * 126).astype(np.int8).view(np.uint8) & 0xFE  # never e4m3's NaN
    for form in QUANTIZED_FORMS:
        scales = values[:, : form.groups(columns)]
        zeros = codes[:, : form.groups(columns)] >> 4 if form.zeros else None
        held = form.hold(columns, codes[:, : columns * CODE_BITS[form.code] // 8], scales, zeros)
        yield held, False
        if form.code == "int8":
            yield replace(held, rotated=True), False
    for name in PROBED_BLOCKS:
        data = np.resize(codes, (len(codes), BLOCK_TYPES[name].row_bytes(columns))).astype(np.uint8)
        data &= 0xBB  # Then no pair of bytes is a large float16.
        yield Blocks(name, columns, data), False
