"""Random GGUF blocks, and their values by the `gguf` package."""

import gguf
import numpy as np

from ferrule.weights.blocks import BLOCK_TYPES, Blocks


def random_blocks(name, rows, columns, seed=0):
    """Any bytes, but for scales and minimums that keep the weights below about 1."""
    kind, rng = BLOCK_TYPES[name], np.random.default_rng(seed)
    data = rng.integers(256, size=(rows, kind.row_bytes(columns)), dtype=np.uint8)
    floats = data.view(np.float16).reshape(-1, kind.bytes // 2)
    bits = sum(f.bits for f in (kind.codes, kind.high_codes, kind.scales, kind.high_scales))
    for at in (kind.scale_at, kind.min_at or kind.scale_at):
        floats[:, at // 2] = rng.uniform(-1, 1, len(floats)) / 2**bits
    return Blocks(name, columns, data)


def dequantize(blocks):
    return gguf.dequantize(blocks.data, gguf.GGMLQuantizationType[blocks.type])
