"""What a program reads of pictures on a torch device: three positions a row, and features."""

import numpy as np
import torch
from torch import Tensor

from ferrule.backends.torch.batch import Int32Array
from ferrule.backends.torch.cache import ELEMENTS
from ferrule.backends.torch.device import Device
from ferrule.program.values import Dtype
from ferrule.protocol.plan import Vision


class ImageInputs:
    def __init__(self, device: Device, rows: int, vision: Vision | None, dtype: Dtype) -> None:
        """Without `vision` it serves the tower, which has positions and reads no features."""
        self._device, self._has_axes = device, not vision or vision.has_axes
        size = (vision.slots, vision.width) if vision else (0, 0)
        self._features = torch.empty(size, dtype=ELEMENTS[dtype], device=device.place)
        self.positions = torch.zeros(rows, 3, dtype=torch.int32, device=device.place)
        # The step's rows that are pictures', and then their slots.
        self._indices, self._count = self.positions.new_zeros(2 * rows), 0

    def send(self, positions: Int32Array, slots: Int32Array) -> None:
        """`slots` is negative for a row of text, and empty if all rows are."""
        if self._has_axes:
            self._device.upload(self.positions.view(-1), positions.copy())  # It is read-only.
        self.clear()
        if len(slots):
            rows = np.flatnonzero(slots >= 0).astype(np.int32)
            self._device.upload(self._indices, np.concatenate([rows, slots[rows]]))
            self._count = len(rows)

    def clear(self) -> None:
        self._count = 0

    def load(self, x: Tensor, offset: int, adds: bool) -> None:
        """The LoadImage op. It queues nothing for text, and so nothing in a graph."""
        if self._count:
            rows, slots = self._indices[: 2 * self._count].chunk(2)
            features = self._features[slots, offset : offset + x.shape[1]].to(x.dtype)
            x[rows] = x[rows] + features if adds else features

    def store(self, slots: list[int], rows: Tensor) -> None:
        self._features[slots] = rows
