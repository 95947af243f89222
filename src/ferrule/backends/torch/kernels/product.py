"""One product for what torch's cannot do: quantized weights, experts, heads, fp32 results, and
batch invariance. Weights are expanded a tile at a time, and a gate is applied before the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backends.torch.batch import Assignments
from ferrule.backends.torch.kernels.activations import activate, constants, gated
from ferrule.backends.torch.kernels.codes import expand
from ferrule.backends.torch.kernels.tuning import stages
from ferrule.backends.torch.weights import Stack
from ferrule.program.rules import Activation

FEW_ROWS, MANY_ROWS = 16, 64


def product(
    out: Tensor,
    x: Tensor,
    weight: Stack,
    scale: float = 1.0,
    activation: Activation | None = None,
    assignments: Assignments | None = None,
    terms: Tensor | None = None,
    *,
    invariant: bool = False,
) -> None:
    """If `invariant`, the weight alone chooses the tiles, so no batch can change a row's bits."""
    matrices, outputs, count = len(weight.values), weight.rows, len(out)
    heads, experts = (1, matrices) if assignments else (matrices, 1)
    many = count > (FEW_ROWS * experts if assignments else 2 * FEW_ROWS) and not invariant
    rows = MANY_ROWS if many or invariant else FEW_ROWS
    # A narrow weight gets narrow tiles, so that one row still gives every multiprocessor work.
    width = outputs * matrices
    lanes = 16 if width <= 512 else 128 if many else 64 if width > 8192 else 32
    element = max(x.element_size(), weight.values.element_size())
    depth = (128 if lanes > 64 or (element == 4 and rows == MANY_ROWS) else 256) // element
    if weight.code and lanes <= 32 and rows == FEW_ROWS:  # Keep enough bytes in flight.
        depth *= 2
    if weight.code == "blocks":  # Each byte has an address of its own, and those fill registers.
        depth = min(depth, 4096 // lanes)
    # Each expert that has an assignment may end in a tile that is not full.
    tiles = min(count, triton.cdiv(count, rows) + experts - 1)
    _product[tiles, triton.cdiv(outputs, lanes), heads](
        out, x, weight.values, weight.scales, weight.row_scales, weight.zeros, weight.order,
        weight.bias, assignments and assignments.sorted, assignments and assignments.ends, terms,
        count,
        out.stride(0), x.stride(0), out.stride(-2), x.stride(-2), scale,
        OUTPUTS=outputs, INPUTS=weight.columns, CODE=weight.code, GROUP=weight.group,
        GATE=outputs > out.shape[-1], **constants(activation),
        EXPERTS=experts, EXPERT_BLOCK=triton.next_power_of_2(experts),
        SHARING=count // len(x), ROWS=rows, LANES=lanes, DEPTH=depth, num_stages=stages(3),
    )  # fmt: skip


@triton.jit
def _own_assignments(ends, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert and its range of the sorted assignments, which may be empty."""
    expert = tl.arange(0, BLOCK)
    end = tl.load(ends + expert, expert < EXPERTS, 0)
    begin = tl.load(ends + expert - 1, (expert > 0) & (expert < EXPERTS), 0)
    tiles = tl.cdiv(end - begin, ROWS)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    own = ((tile >= 0) & (tile < tiles)).to(tl.int32)
    return tl.sum(own * expert), tl.sum(own * (begin + tile * ROWS)), tl.sum(own * end)


@triton.jit(do_not_specialize=["count"])
def _product(
    out, x, values, scales, row_scales, zeros, order, bias, assignments, ends, terms, count,
    out_stride, x_stride, out_head_stride, x_head_stride, scale,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, CODE: tl.constexpr, GROUP: tl.constexpr,
    GATE: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, SHARING: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """A tile is LANES rows of one matrix by ROWS of `out`. SHARING of those read one row of x."""
    if assignments is not None:
        matrix, first, end = _own_assignments(ends, EXPERTS, EXPERT_BLOCK, ROWS)
        if first >= end:
            return
        places = first + tl.arange(0, ROWS)
        live = places < end
        rows = tl.load(assignments + places, live, 0).to(tl.int64)
    else:
        matrix = tl.program_id(2)
        rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = rows < count
        out += matrix * out_head_stride
        x += matrix * x_head_stride
    lanes = tl.minimum(tl.program_id(1) * LANES + tl.arange(0, LANES), OUTPUTS - 1)
    if GATE:  # Neighbours are a gate and the value that it scales.
        lanes = lanes // 2 + lanes % 2 * (OUTPUTS // 2)
    lanes += matrix.to(tl.int64) * OUTPUTS
    x += (rows // SHARING * x_stride)[None, :]

    # The weights are the left operand, which a matrix unit can take from registers.
    total = tl.zeros((LANES, ROWS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        inside = inner < INPUTS
        if order is not None:
            inner = tl.load(order + matrix * INPUTS + inner, inside, 0)
        b = tl.load(x + inner[:, None], inside[:, None] & live[None, :], 0)
        a = expand(values, scales, zeros, lanes, start, INPUTS, DEPTH, CODE, GROUP)
        if CODE is None:
            total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        else:
            total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    if row_scales is not None:
        total *= tl.load(row_scales + lanes)[:, None]
    if terms is not None:  # They are [row, output], for one matrix.
        total += tl.load(terms + lanes[:, None] + rows * OUTPUTS, live[None, :], 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + lanes).to(tl.float32)[:, None]

    result = tl.trans(total) * scale
    pair: tl.constexpr = 2 if GATE else 1
    if GATE:
        gate, value = tl.split(tl.reshape(result, (ROWS, LANES // 2, 2)))
        result = gated(gate, value, FUNCTION, LIMIT, ALPHA, SHIFT)
    else:
        result = activate(result, FUNCTION, LIMIT, ALPHA)
    columns = tl.program_id(1) * (LANES // pair) + tl.arange(0, LANES // pair)[None, :]
    stored = live[:, None] & (columns < OUTPUTS // pair)
    tl.store(out + rows[:, None] * out_stride + columns, result, stored)
