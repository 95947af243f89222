"""Allocates what has a part for each page. If the pool is elastic, that is address space alone."""

import math
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ferrule.memory.pool_memory import HostSpace, PoolMemory
from ferrule.protocol.footprint import CHUNK_BYTES
from ferrule.protocol.plan import Plan
from ferrule.utils.errors import StartError


class Pools:
    def __init__(self, plan: Plan, place: torch.device) -> None:
        self.memory, self._plan, self._place = PoolMemory(plan), plan, place

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, page_bytes: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not (self._plan.elastic and size):
            return torch.empty(shape, dtype=dtype, device=self._place)
        space = (
            CudaSpace(size, self._place) if self._place.type == "cuda" else HostSpace.reserve(size)
        )
        self.memory.add(space, page_bytes)
        data = space if isinstance(space, CudaSpace) else space.memory
        return torch.as_tensor(data, device=self._place).view(dtype).view(shape)


class CudaSpace:
    """On the driver's virtual memory API. A tensor made from it keeps it alive."""

    def __init__(self, size: int, place: torch.device) -> None:
        if torch.version.hip or not (find_spec("cuda") and find_spec("cuda.bindings")):
            raise StartError(
                "--memory-pool on a GPU needs CUDA and cuda-bindings: "
                "run pip install '.[cuda]' in Ferrule's checkout."
            )
        from cuda.bindings import driver

        self._driver: Any = driver
        self._place = place
        self._mapped: set[int] = set()
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = place.index
        torch.cuda.synchronize(place)  # which makes torch's context the current one
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        if CHUNK_BYTES % self._call("cuMemGetAllocationGranularity", self._kind, least):
            raise StartError("This GPU maps memory in units too large for --memory-pool.")
        reserved = -(-size // CHUNK_BYTES) * CHUNK_BYTES
        self._base = int(self._call("cuMemAddressReserve", reserved, CHUNK_BYTES, 0, 0))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._base, False),
            "version": 3,
        }

    def commit(self, chunks: list[int]) -> bool:
        for chunk in chunks:
            address = self._base + chunk * CHUNK_BYTES
            try:
                handle = self._call("cuMemCreate", CHUNK_BYTES, self._kind, 0)
                try:
                    self._call("cuMemMap", address, CHUNK_BYTES, 0, handle, 0)
                finally:  # The memory lasts for as long as it is mapped.
                    self._call("cuMemRelease", handle)
                self._mapped.add(chunk)
                self._call("cuMemSetAccess", address, CHUNK_BYTES, [self._access], 1)
            except MemoryError:
                return False
        return True

    def release(self, chunks: list[int]) -> None:
        if mapped := self._mapped.intersection(chunks):
            torch.cuda.synchronize(self._place)
        for chunk in mapped:
            self._call("cuMemUnmap", self._base + chunk * CHUNK_BYTES, CHUNK_BYTES)
        self._mapped -= mapped

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} gave {status.name}")
        return results[0] if results else None
