"""Quantizes float weights to int8 or int4 at load, searching for each group's best scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ferrule.weights.floats import Array, to_float32
from ferrule.weights.forms import CODE_BITS, CODE_VALUES, HADAMARD, Form, Quantized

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
        if rule.rotated:
            x = x @ HADAMARD / GROUP
        peaks = np.where(x.max(1) > -x.min(1), x.max(1), x.min(1))
        x = x / np.where(np.abs(peaks) > 1e-30, peaks, np.inf)[:, None]
        best = np.zeros_like(peaks)
        for reach in rule.reaches:
            steps = x * -reach
            steps *= 1 + rule.bend * (8 - np.abs(steps))
            tried = np.rint(steps).clip(-half, half - 1).astype(np.int8)
            q = rule.nibble_values[tried + 8] if half == 8 else tried.astype(np.float32)
            cross = np.vecdot(q, x)
            scale = cross / np.vecdot(q, q).clip(1)
            better = scale * cross > best
            best[better] = (scale * cross)[better]
            codes[strip][better], scales[strip][better] = tried[better], (scale * peaks)[better]
    return (codes if half > 8 else (codes[:, ::2] + 8) | (codes[:, 1::2] + 8) << 4), scales


@dataclass(frozen=True)
class IntegerQuantizer:
    """Tries a group's largest value at each of `reaches` steps below zero, where there is one code
    more than above. Each try gets its least-squares scale, and the least error wins.
    """

    form: Form
    reaches: tuple[float, ...]
    search: Search = search_in_numpy
    rotated: bool = False  # as in Quantized; a matrix with a short last group is not

    @property
    def bend(self) -> float:
        """y even steps become the code y (1 + bend (8 - |y|)): the inverse of its value."""
        return 0.0486 if self.form.code == "bent4" else 0.0

    @property
    def nibble_values(self) -> Array:
        return CODE_VALUES["bent4"] if self.bend else CODE_VALUES["int4"] - 8

    def __call__(self, values: Array) -> Quantized:
        """Raises FloatingPointError if a value is NaN or infinite."""
        rows, columns = values.shape
        if padding := -columns % GROUP:
            values = np.concatenate([values, np.zeros((rows, padding), values.dtype)], 1)
        rule = replace(self, rotated=self.rotated and not padding)
        codes, scales = self.search(rule, values.reshape(-1, GROUP))
        if not np.isfinite(scales).all():
            raise FloatingPointError
        used = -(-columns * CODE_BITS[self.form.code] // 8)
        held = self.form.hold(columns, codes.reshape(rows, -1)[:, :used], scales.reshape(rows, -1))
        return replace(held, rotated=rule.rotated)


INT8 = IntegerQuantizer(Form("int8", GROUP), (128, 127, 126, 125, 124, 123, 122, 121))
INT4 = IntegerQuantizer(Form("int4", GROUP), (8, 7.6, 8.4, 7.2, 8.8, 6.9))
BENT4 = replace(INT4, form=Form("bent4", GROUP))
