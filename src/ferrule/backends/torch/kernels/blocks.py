"""Turns the blocks of a GGUF file into floats. ferrule.weights.blocks describes their layout."""

import triton
import triton.language as tl


@triton.jit
def _field(blocks, i, live, FIELD: tl.constexpr):
    """Entry i of a BitField, in each of the blocks."""
    if FIELD.bits == 0:
        numbers = 0
    elif FIELD.bits == 6:
        whole = tl.load(blocks + FIELD.at + i // 8 * 4 + i % 4, live, 0).to(tl.int32)
        low = tl.load(blocks + FIELD.at + 8 + i % 4, live, 0).to(tl.int32) >> i // 8 * 4 & 15
        numbers = tl.where(i % 8 < 4, whole & 63, low | whole >> 6 << 4)
    elif FIELD.bits == 8:
        numbers = tl.load(blocks + FIELD.at + i, live, 0).to(tl.int8, bitcast=True).to(tl.int32)
    else:
        in_byte: tl.constexpr = 8 // FIELD.bits
        at = FIELD.at + i // (FIELD.run * in_byte) * FIELD.run + i % FIELD.run
        numbers = tl.load(blocks + at, live, 0).to(tl.int32)
        numbers = numbers >> i // FIELD.run % in_byte * FIELD.bits & (1 << FIELD.bits) - 1
    return numbers


@triton.jit
def _float16(at, live):
    return tl.load(at.to(tl.pointer_type(tl.float16)), live, 0).to(tl.float32)


@triton.jit
def _expand_part(rows, own, begin, end, DEPTH: tl.constexpr, TYPE: tl.constexpr):
    """As [row, group, column in it], so that a group's scale is loaded once."""
    first = (begin + tl.arange(0, DEPTH // TYPE.group) * TYPE.group)[None, :, None]
    blocks = rows[:, None, None] + first // TYPE.size * TYPE.bytes
    live, group = own[:, None, None] & (first < end), first % TYPE.size // TYPE.group
    i = first % TYPE.size + tl.arange(0, TYPE.group)[None, None, :]
    high = _field(blocks, i, live, TYPE.high_codes) << TYPE.codes.bits
    codes = (_field(blocks, i, live, TYPE.codes) | high) - TYPE.zero
    scales = _float16(blocks + TYPE.scale_at, live)
    if TYPE.scales.bits > 0:
        high_scales = _field(blocks, group, live, TYPE.high_scales) << 4
        scales *= (_field(blocks, group, live, TYPE.scales) | high_scales) - TYPE.scale_zero
    tile = codes.to(tl.float32) * scales
    if TYPE.min_at > 0:
        mins = _float16(blocks + TYPE.min_at, live)
        if TYPE.scales.bits > 0:
            mins *= -_field(blocks, TYPE.size // TYPE.group + group, live, TYPE.scales)
        tile += mins
    return tl.reshape(tile, (rows.shape[0], DEPTH))


@triton.jit
def expand_blocks(
    values, rows, start, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LAYOUT: tl.constexpr
):
    """DEPTH columns of the rows of a Stack that has this BlockLayout. Zero past the edge."""
    matrices, rows = values + rows // LAYOUT.rows * LAYOUT.bytes, rows % LAYOUT.rows
    tile = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    for i in tl.static_range(len(LAYOUT.parts)):
        tile += _part(matrices, rows, start, COLUMNS, DEPTH, LAYOUT.parts[i])
    return tile


@triton.jit
def _part(matrices, rows, start, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PART: tl.constexpr):
    """Zero for the rows of other parts."""
    rows -= PART.first_row
    own, begins = (rows >= 0) & (rows < PART.rows), matrices + PART.at + rows * PART.row_bytes
    return _expand_part(begins, own, start + PART.skip, COLUMNS + PART.skip, DEPTH, PART.kind)
