"""Copies pages and recurrent state to and from the staging buffers that the front end shares."""

import mmap
import os

import numpy as np

from ferrule.protocol.executor import Backend, PageBytes, StateBytes
from ferrule.protocol.step import PageCopy, StateCopy


class PageCopier:
    def __init__(self, target: Backend, staging: int) -> None:
        """`staging` is a descriptor of the shared memory."""
        self._target, plan = target, target.plan
        transfers = plan.transfers
        assert transfers
        os.ftruncate(staging, transfers.staging_buffers * transfers.page_bytes)
        memory = np.frombuffer(mmap.mmap(staging, 0), np.uint8)
        self._buffers = memory.reshape(transfers.staging_buffers, -1)
        self._state_bytes = transfers.state_bytes
        kv_bytes = 0 if transfers.empty_pages else transfers.page_bytes - plan.page_hidden_bytes
        end = kv_bytes + plan.page_hidden_bytes
        self._staging = [(buffer[:kv_bytes], buffer[kv_bytes:end]) for buffer in self._buffers]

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
        return [(page, PageBytes(*self._staging[buffer], group)) for page, group, buffer in copies]
