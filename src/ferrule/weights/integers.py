"""Quantizes float weights to int8 or int4 at load, searching for each group's best scale."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ferrule.weights.floats import Array, to_float32
from ferrule.weights.forms import CODE_BITS, Form, Quantized

GROUP = 32
STRIP_GROUPS = 2048

Search = Callable[["IntegerQuantizer", Array], tuple[Array, Array]]
"""From [groups, GROUP] floats to each group's code bytes and its scale, which is NaN if any is."""


def search_in_numpy(rule: "IntegerQuantizer", groups: Array) -> tuple[Array, Array]:
    half = 1 << CODE_BITS[rule.form.code] - 1
    codes, scales = np.zeros(groups.shape, np.int8), np.zeros(len(groups), np.float32)
    for first in range(0, len(groups), STRIP_GROUPS):
        strip = slice(first, first + STRIP_GROUPS)
        x: Array = to_float32(groups[strip])
        if not np.isfinite(x).all():
            return codes, scales + np.nan
        peaks = np.where(x.max(1) > -x.min(1), x.max(1), x.min(1))
        x = x / np.where(np.abs(peaks) > 1e-30, peaks, np.inf)[:, None]
        best = np.zeros_like(peaks)
        for reach in rule.reaches:
            q = np.rint(x * -reach).clip(-half, half - 1)
            cross = np.vecdot(q, x)
            scale = cross / np.vecdot(q, q).clip(1)
            better = scale * cross > best
            best[better] = (scale * cross)[better]
            codes[strip][better], scales[strip][better] = q[better], (scale * peaks)[better]
    return (codes if half > 8 else (codes[:, ::2] + 8) | (codes[:, 1::2] + 8) << 4), scales


@dataclass(frozen=True)
class IntegerQuantizer:
    """Tries a group's largest value at each of `reaches` steps below zero, where there is one code
    more than above. Each try gets its least-squares scale, and the least error wins.
    """

    form: Form
    reaches: tuple[float, ...]
    search: Search = search_in_numpy

    def __call__(self, values: Array) -> Quantized:
        """Raises FloatingPointError if a value is NaN or infinite."""
        rows, columns = values.shape
        if padding := -columns % GROUP:
            values = np.concatenate([values, np.zeros((rows, padding), values.dtype)], 1)
        codes, scales = self.search(self, values.reshape(-1, GROUP))
        if not np.isfinite(scales).all():
            raise FloatingPointError
        used = -(-columns * CODE_BITS[self.form.code] // 8)
        return self.form.hold(columns, codes.reshape(rows, -1)[:, :used], scales.reshape(rows, -1))


INT8 = IntegerQuantizer(Form("int8", GROUP), (128, 127, 126, 125, 124, 123, 122, 121))
INT4 = IntegerQuantizer(Form("int4", GROUP), (8, 7.6, 8.4, 7.2, 8.8, 6.9))
