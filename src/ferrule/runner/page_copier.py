"""Copies pages between the KV pool and the staging buffers that the front end shares."""

import mmap
import os

import numpy as np

from ferrule.protocol.executor import Backend, PageBytes
from ferrule.protocol.step import PageCopy


class PageCopier:
    def __init__(self, target: Backend, staging: int) -> None:
        """`staging` is a descriptor of the shared memory."""
        self._target, plan = target, target.plan
        transfers = plan.transfers
        assert transfers
        os.ftruncate(staging, transfers.staging_buffers * transfers.page_bytes)
        memory = np.frombuffer(mmap.mmap(staging, 0), np.uint8)
        kv_bytes = transfers.page_bytes - plan.page_hidden_bytes
        buffers = memory.reshape(transfers.staging_buffers, -1)
        self._staging = [(buffer[:kv_bytes], buffer[kv_bytes:]) for buffer in buffers]

    def copy_in(self, copies: list[PageCopy]) -> None:
        self._target.write_pages(self._by_page(copies))

    def copy_out(self, copies: list[PageCopy]) -> None:
        self._target.read_pages(self._by_page(copies))

    def _by_page(self, copies: list[PageCopy]) -> list[tuple[int, PageBytes]]:
        return [(page, PageBytes(*self._staging[buffer], group)) for page, group, buffer in copies]
