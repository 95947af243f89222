"""Random weights in place of a checkpoint's, for benchmarks from a config.json alone."""

import zlib

import numpy as np
from numpy.typing import NDArray

from ferrule.program.parameters import Part, Vector, Weight
from ferrule.program.program import Program
from ferrule.weights.blocks import BLOCK_TYPES, Blocks
from ferrule.weights.cache_scales import CacheScales
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.floats import DTYPES, Array, convert
from ferrule.weights.forms import BLOCKS, CODE_BITS, CODE_VALUES, Form, Matrix, Quantized
from ferrule.weights.schemes import FLOAT, Scheme

# A prime, so that the rows of a matrix differ although the values repeat.
PERIOD = 1_000_003
DEVIATION = 0.02


class DummyCheckpoint(Checkpoint):
    """Every matrix is a window on one array, so making it costs nothing. Each start is alike."""

    def __init__(self, program: Program, scheme: Scheme = FLOAT) -> None:
        self.scheme, self._dtype = scheme, DTYPES[program.dtype]
        self._tensors, self._readers, self._prefix = {}, {}, ""
        self._within, self._sources = {}, {}
        self._cache_scales = CacheScales({})
        rng = np.random.default_rng(0)
        codes = rng.integers(256, size=PERIOD, dtype=np.uint8)
        codes[codes & 0x7F == 0x7F] = 0  # NaN in FP8
        floats = convert(DEVIATION * rng.standard_normal(PERIOD, np.float32), self._dtype)
        self._pools = {"codes": codes, "floats": floats}

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        """Gains and factors of one, and biases of zero."""
        if vector.name.endswith(("_min", "_max")):  # bounds, which should hold nothing back
            return np.full(1, np.inf if vector.name.endswith("_max") else -np.inf, np.float32)
        is_factor = vector.name.endswith((".weight", "scale", "scalar"))
        return np.full(vector.held_size, is_factor, np.float32)

    def _matrix(self, weight: Weight, form: Form | None) -> Matrix:
        if not form or weight.row_ids:
            return super()._matrix(weight, form)
        held, columns = zip(weight.parts, weight.held.rows, strict=True), weight.held.columns
        bias = np.zeros(weight.rows, np.float32) if weight.bias else None
        if form == BLOCKS:
            typed = zip(self.scheme.block_types(weight), held, strict=True)
            return Matrix([self._blocks(t, p.module, len(r), columns) for t, (p, r) in typed], bias)
        parts = [
            self._quantized(p.module, len(r), len(columns), form.cut(columns)) for p, r in held
        ]
        return Matrix(parts, bias)

    def _floats(self, part: Part, columns: int) -> Array:
        return self._window("floats", part.module, part.rows, columns)

    def _quantized(self, module: str, rows: int, columns: int, form: Form) -> Quantized:
        codes = self._window("codes", module, rows, -(-columns * CODE_BITS[form.code] // 8))
        groups = (rows, form.groups(columns))
        scales = np.ones(groups, np.float32 if form.code == "e4m3" else np.float16)
        row_scales = np.full(rows, DEVIATION / np.nanstd(CODE_VALUES[form.code]), np.float32)
        zeros = np.full(groups, 8, np.uint8) if form.zeros else None
        group = form.group_for(columns)
        return Quantized(form.code, columns, codes, group, scales, row_scales, zeros)

    def _blocks(self, name: str, module: str, rows: int, columns: range) -> Blocks:
        kind = BLOCK_TYPES[name]
        data = self._window(
            "codes", module, rows, kind.row_bytes(len(columns), columns.start)
        ).copy()
        bits = kind.codes.bits + kind.high_codes.bits + kind.scales.bits + kind.high_scales.bits
        floats = data.view(np.float16).reshape(-1, kind.bytes // 2)
        floats[:, kind.scale_at // 2] = floats[:, (kind.min_at or kind.scale_at) // 2] = (
            4 * DEVIATION / 2**bits
        )
        return Blocks(name, len(columns), data, columns.start)

    def _window(self, kind: str, module: str, rows: int, columns: int) -> Array:
        start, pool = zlib.crc32(module.encode()) % PERIOD, self._pools[kind]
        if len(pool) < start + rows * columns:
            periods = rows * columns // PERIOD + 2
            pool = np.tile(pool[:PERIOD].view(np.uint8), periods).view(pool.dtype)
            self._pools[kind] = pool
        return pool[start : start + rows * columns].reshape(rows, columns)
