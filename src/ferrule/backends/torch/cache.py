"""The KV pool and the hidden states on the device, and what attention needs beside it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backends.torch.batch import Tiling
from ferrule.backends.torch.pools import Pools
from ferrule.protocol.plan import Plan

ELEMENTS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FP8 = ELEMENTS["fp8_e4m3"] = torch.uint8  # e4m3fn's bits, which not every GPU has a type for


class Layer(NamedTuple):
    """One layer's view of the pool."""

    keys: Tensor  # [page, KV head, slot, dim]
    values: Tensor  # in a latent cache, a view of the keys
    pages: Tensor  # each sequence's page table
    tiling: Tiling
    partials: Tensor  # [plan.split_slots, value dim]: the outputs of a split context's parts
    log_sums: Tensor  # [plan.split_slots]: the log of each part's sum of weights


def scratch_slot(plan: Plan) -> int:
    """Where padding rows write: the first slot past the plan's pages."""
    return plan.pages * plan.kv.page_size


def zero_slot(plan: Plan) -> int:
    """Its state is the zeros that position 0 loads."""
    return scratch_slot(plan) + 1


def allocate_hidden(plan: Plan, pools: Pools) -> Tensor:
    size, width = plan.kv.page_size, plan.hidden_width
    states = pools.empty(((plan.pages + 1) * size, width), torch.bfloat16, 2 * size * width)
    states[zero_slot(plan)] = 0
    return states


class Cache:
    """A page holds all its layers. One page past the plan's is scratch, for padding rows."""

    def __init__(
        self, plan: Plan, pages: Tensor, tiling: Tiling, value_dim: int, pools: Pools | None = None
    ) -> None:
        kv, place = plan.kv, pages.device
        self._kv, self._value_dim, slots = kv, value_dim, kv.heads * kv.page_size
        size = (plan.pages + 1, kv.layers, slots * (kv.key_dim + kv.value_dim))
        self.pool = (pools or Pools(plan, place)).empty(size, ELEMENTS[kv.element], kv.page_bytes)
        front, back = self.pool.tensor_split([slots * kv.key_dim], dim=2)
        by_slot = (*size[:2], kv.heads, kv.page_size)
        self._keys = front.view(*by_slot, kv.key_dim)
        self._values = back.view(*by_slot, kv.value_dim)
        partials = torch.empty(plan.split_slots, value_dim, device=place)
        self._shared = (pages, tiling, partials, torch.empty(plan.split_slots, device=place))

    def layer(self, index: int) -> Layer:
        keys, values = self._keys[:, index], self._values[:, index]
        if not self._kv.value_dim:
            values = keys[..., : self._value_dim]
        return Layer(keys, values, *self._shared)

    def by_head(self, page: int) -> list[Tensor]:
        """A page's keys, and any values, as bytes: [layer, KV head, byte]."""
        pools = (pool[page] for pool in (self._keys, self._values) if pool.numel())
        return [pool.flatten(2).view(torch.uint8) for pool in pools]

    def copy(self, slots: Tensor) -> None:
        """Copies the KV of the slots `slots[0]` to `slots[1]`, in every layer."""
        pages, places = slots // self._kv.page_size, slots % self._kv.page_size
        for pool in (self._keys, self._values):
            pool[pages[1], :, :, places[1]] = pool[pages[0], :, :, places[0]]
