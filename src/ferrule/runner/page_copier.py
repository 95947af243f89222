"""Copies pages and recurrent state to and from the staging buffers of transfers and tiers."""

import mmap
import os

import numpy as np
from numpy.typing import NDArray

from ferrule.memory.pool_memory import HostSpace
from ferrule.planning.tiers import DRAFT_MARK_BYTES
from ferrule.protocol.executor import Backend, PageBytes, StateBytes
from ferrule.protocol.plan import Plan, Transfers
from ferrule.protocol.step import Copies, PageCopy, StateCopy
from ferrule.runner.speculation.model import ModelProposer


class PageCopier:
    def __init__(
        self, target: Backend, layout: Transfers, memory: NDArray[np.uint8], draft_bytes: int = 0
    ) -> None:
        self._target, self._state_bytes = target, layout.state_bytes
        self._buffers = memory.reshape(layout.staging_buffers, -1)
        self._end = 0 if layout.empty_pages else layout.page_bytes - draft_bytes
        self._kv_bytes = self._end - target.plan.page_hidden_bytes

    @classmethod
    def for_transfers(cls, target: Backend, staging: int) -> "PageCopier":
        """`staging` is a descriptor of the memory that the front end shares."""
        transfers = target.plan.transfers
        assert transfers
        os.ftruncate(staging, transfers.staging_buffers * transfers.page_bytes)
        return cls(target, transfers, np.frombuffer(mmap.mmap(staging, 0), np.uint8))

    def copy_in(self, copies: list[PageCopy]) -> None:
        self._target.write_pages(self._by_page(copies))

    def copy_out(self, copies: list[PageCopy]) -> None:
        self._target.read_pages(self._by_page(copies))

    def copy_states_in(self, copies: list[StateCopy]) -> None:
        self._target.write_states(self._state_pieces(copies))

    def copy_states_out(self, copies: list[StateCopy]) -> None:
        self._target.read_states(self._state_pieces(copies))

    def _state_pieces(self, copies: list[StateCopy]) -> list[StateBytes]:
        """A checkpoint's last part may not fill its buffer."""
        size = self._buffers.shape[1]
        starts = ((checkpoint, part * size, buffer) for checkpoint, part, buffer in copies)
        return [
            StateBytes(checkpoint, start, self._buffers[buffer, : self._state_bytes - start])
            for checkpoint, start, buffer in starts
        ]

    def _by_page(self, copies: list[PageCopy]) -> list[tuple[int, PageBytes]]:
        kv, states = (
            self._buffers[:, : self._kv_bytes],
            self._buffers[:, self._kv_bytes : self._end],
        )
        return [(page, PageBytes(kv[n], states[n], group)) for page, group, n in copies]


def reserve_host_cache(plan: Plan) -> NDArray[np.uint8]:
    """Call once: the worker's file threads keep it. Memory is committed as it is written."""
    if not plan.tiers:
        return np.empty(0, np.uint8)
    memory = HostSpace.reserve(plan.tiers.host_bytes).memory
    return memory.reshape(plan.tiers.host.staging_buffers, -1)


class TierCopier(PageCopier):
    """Its buffers are the host cache. Each ends with a draft's KV, and whether that was filled."""

    def __init__(
        self, target: Backend, draft: ModelProposer | None, memory: NDArray[np.uint8]
    ) -> None:
        tiers = target.plan.tiers
        assert tiers
        super().__init__(target, tiers.host, memory, tiers.draft_bytes)
        self._draft, self._has_room = draft, tiers.draft_bytes > 0

    def offload(self, copies: Copies) -> None:
        if copies.pages:
            self.copy_out(copies.pages)
        if copies.states:
            self.copy_states_out(copies.states)
        for page, group, buffer in copies.pages if self._has_room else ():
            self._buffers[buffer, -1] = bool(self._draft and not group and self._draft.filled[page])
        if self._draft and (pages := self._draft_pages(copies.pages)):
            self._draft.backend.read_pages(pages)

    def restore(self, copies: Copies) -> None:
        if copies.pages:
            self.copy_in(copies.pages)
        if copies.states:
            self.copy_states_in(copies.states)
        if self._draft:
            for page, _, buffer in copies.pages:
                self._draft.filled[page] = self._buffers[buffer, -1]
            if pages := self._draft_pages(copies.pages):
                self._draft.backend.write_pages(pages)

    def _draft_pages(self, copies: list[PageCopy]) -> list[tuple[int, PageBytes]]:
        """A draft's pages come with the hidden states too, which are the target's."""
        kv = self._buffers[:, self._end : -DRAFT_MARK_BYTES]
        states = self._buffers[:, self._kv_bytes : self._end]
        filled = [(page, n) for page, _, n in copies if self._buffers[n, -1]]
        return [(page, PageBytes(kv[n], states[n], 0)) for page, n in filled]
