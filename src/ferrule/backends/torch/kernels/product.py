"""A dense product for the two jobs that torch's cannot do: fp32 logits, and batch invariance.

The weight's shape alone picks the tiles, so a row's bits do not depend on the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backends.torch.kernels.tuning import stages

ROWS = 64


def product(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> None:
    outputs, inputs = weight.shape
    # A narrow weight gets narrow tiles, so that one row still gives every multiprocessor work.
    columns = 128 if outputs > 16384 else 64 if outputs > 8192 else 32
    depth = (128 if columns > 32 else 256) // x.element_size()
    _product[triton.cdiv(len(x), ROWS), triton.cdiv(outputs, columns)](
        out, x, weight, bias, len(x), out.stride(0), x.stride(0), scale,
        OUTPUTS=outputs, INPUTS=inputs, ROWS=ROWS, COLUMNS=columns, DEPTH=depth,
        num_stages=stages(4),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _product(
    out, x, weight, bias, count, out_stride, x_stride, scale,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        across, down = inner[None, :], inner[:, None]
        a = tl.load(x + rows * x_stride + across, (rows < count) & (across < INPUTS), 0)
        b = tl.load(weight + columns * INPUTS + down, (columns < OUTPUTS) & (down < INPUTS), 0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS).to(tl.float32)
    tl.store(out + rows * out_stride + columns, total * scale, (rows < count) & (columns < OUTPUTS))
