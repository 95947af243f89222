"""The KV pool on the device, and what attention needs beside it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backends.torch.batch import Tiling
from ferrule.core.plan import Plan

ELEMENTS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FP8 = ELEMENTS["fp8_e4m3"] = torch.uint8  # e4m3fn's bits, which not every GPU has a type for


class Layer(NamedTuple):
    """One layer's view of the pool."""

    keys: Tensor  # [page, KV head, slot, dim]
    values: Tensor  # in a latent cache, a view of the keys
    pages: Tensor  # each seat's page table
    tiling: Tiling
    partials: Tensor  # [plan.split_slots, value dim]: the outputs of a split context's parts
    weights: Tensor  # [plan.split_slots]: their log sums


class Cache:
    """A page holds all its layers. One page past the plan's is scratch, for padding rows."""

    def __init__(self, plan: Plan, pages: Tensor, tiling: Tiling, value_dim: int) -> None:
        kv, place = plan.kv, pages.device
        self._kv, self._value_dim, self._slots = kv, value_dim, kv.heads * kv.page_size
        size = (plan.pages + 1, kv.layers, self._slots * (kv.key_dim + kv.value_dim))
        self.pool = torch.empty(size, dtype=ELEMENTS[kv.element], device=place)
        partials = torch.empty(plan.split_slots, value_dim, device=place)
        self._shared = (pages, tiling, partials, torch.empty(plan.split_slots, device=place))

    def layer(self, index: int) -> Layer:
        kv = self._kv
        front, back = self.pool[:, index].tensor_split([self._slots * kv.key_dim], dim=1)
        size = (len(front), kv.heads, kv.page_size, -1)
        keys = front.view(size)
        values = back.view(size) if kv.value_dim else keys[..., : self._value_dim]
        return Layer(keys, values, *self._shared)
