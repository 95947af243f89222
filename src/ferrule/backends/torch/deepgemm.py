"""Linears in block FP8 by DeepGEMM, which rounds their inputs to FP8 too."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backends.torch.cache import FP8
from ferrule.backends.torch.kernel_set import Kernel, KernelSet
from ferrule.backends.torch.weights import Stack
from ferrule.program.ops import Linear
from ferrule.program.program import Program

logger = logging.getLogger("ferrule")

BLOCK = 128


def find_deepgemm(kernels: KernelSet, program: Program, place: torch.device) -> Kernel | None:
    """Its product; or None, and a log line that says why it cannot serve."""
    if kernels.invariant:
        obstacle = "it does not combine with --enable-deterministic-inference"
    elif program.dtype != "bfloat16":
        obstacle = "it needs --dtype bfloat16"
    elif place.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability()[0] != 9):
        obstacle = "it takes the checkpoint's scales only on Hopper GPUs"
    else:
        try:
            from deep_gemm import fp8_gemm_nt
        except ImportError:
            obstacle = "release 2 or later is not installed"
        else:
            multiply: Kernel = fp8_gemm_nt
            return multiply
    logger.warning("Not using DeepGEMM: %s.", obstacle)
    return None


class DeepGemm:
    """It compiles for each number of rows, so steps are padded to a few, all run at the start."""

    def __init__(
        self,
        multiply: Kernel,
        kernels: KernelSet,
        size: tuple[int, int],  # the most rows and columns of an input
        place: torch.device,
        heartbeat: NDArray[np.uint64],
    ) -> None:
        self._multiply, self._kernels, self._heartbeat = multiply, kernels, heartbeat
        rows, columns = size
        steps = (16, 64, 128, 256, *range(512, rows, 512))
        self._sizes = [*(step for step in steps if step < rows), rows]
        self._codes = torch.zeros(rows * columns, dtype=FP8, device=place)
        self._scales = torch.zeros((rows + 3) * (columns // BLOCK), device=place)
        self._compiled: set[torch.Size] = set()

    def bind(
        self, op: Linear, out: Tensor, x: Tensor, weight: Stack, wide: Tensor
    ) -> Callable[[int, Tensor | None], None] | None:
        """The op as a function of the step's rows and adapters' terms, if DeepGEMM can do it."""
        plain = op.weight.role == "hidden" and not op.weight.bias and op.scale == 1
        if not plain or op.activation or (scales := _block_scales(weight)) is None:
            return None
        blocks, columns = (weight.values[0].view(torch.float8_e4m3fn), scales), weight.columns
        product = wide if op.gate else out

        def run(rows: int, terms: Tensor | None = None) -> None:
            size = next(size for size in self._sizes if size >= rows)
            codes = self._codes[: size * columns].view(size, columns)
            # Column by column, each aligned to 16 bytes; it would copy any other layout.
            scales = self._scales.as_strided((size, columns // BLOCK), (1, -(-size // 4) * 4))
            self._kernels.to_fp8(codes[:rows], scales[:rows], x[:rows])
            self._multiply((codes.view(torch.float8_e4m3fn), scales), blocks, product[:size])
            if terms is not None:
                product[:rows] += terms
            if op.gate:
                self._kernels.gate(out[:rows], product[:rows], op.gate)

        if weight.values.shape not in self._compiled:
            self._compiled.add(weight.values.shape)
            for size in self._sizes:
                run(size)
                self._heartbeat += 1
        return run


def _block_scales(weight: Stack) -> Tensor | None:
    """One for each square of 128, if the weight is made of such."""
    rows, columns = weight.rows, weight.columns
    if weight.code != "e4m3" or weight.group != BLOCK or columns % BLOCK or rows % 16:
        return None
    assert weight.scales is not None
    assert weight.row_scales is not None
    by_row = weight.scales[0] * weight.row_scales[0, :, None]
    scales = by_row[::BLOCK].contiguous()
    return scales if torch.equal(scales.repeat_interleave(BLOCK, 0)[:rows], by_row) else None
