"""The store as the event loop uses it: opened at its first use, and within its size."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ferrule.batch.disk import DiskThread
from ferrule.batch.store import INDEX, BatchStore
from ferrule.config.settings import Settings
from ferrule.config.tenants import DEFAULT_TENANT, keys_by_tenant
from ferrule.utils.errors import FerruleError, Unavailable

Value = TypeVar("Value")


class FolderFull(Unavailable):
    """An owner's share of --file-storage-size is used up."""


class BatchFolder:
    store: BatchStore  # once it is open

    def __init__(self, settings: Settings) -> None:
        # The port keeps a machine's servers apart, and lets each find its own after a restart.
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        usual = Path(state, "ferrule", "batches", str(settings.port))
        self.path = Path(settings.file_storage_path or usual)
        # A server with no key must not show what was stored under one.
        self.owners = [*keys_by_tenant(settings)] or [DEFAULT_TENANT if settings.api_key else ""]
        self.is_open = False
        self._size = settings.file_storage_size
        self._held: Counter[str] = Counter()  # by the uploads and the batches under way
        self._disk: DiskThread | None = DiskThread()

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path / INDEX)  # noqa: PTH110 (Path's raises if it may not look)

    async def open(self) -> None:
        """Raises Unavailable."""

        def open_store(disk: DiskThread) -> None:
            if not self.is_open:
                self.store = BatchStore(self.path)
                disk.held.callback(self.store.close)
                self.is_open = True

        try:
            await self.call(open_store, self._disk)
        except FerruleError as error:
            advice = "--file-storage-path chooses the folder for files and batches."
            raise Unavailable(f"{error} {advice}") from None

    async def close(self) -> None:
        disk, self._disk = self._disk, None
        if disk:
            await disk.close()

    async def call(self, work: Callable[..., Value], *arguments: Any) -> Value:
        """For the store's methods."""
        if not self._disk:
            raise Unavailable("The server is shutting down.")
        return await self._disk.call(work, *arguments)

    def hold(self, owner: str, size: int) -> None:
        """Counts bytes that the index does not know of yet. A negative size gives back."""
        self._held[owner] += size

    def check_room(self, owner: str, size: int = 0) -> None:
        """Raises FolderFull. Shares are fixed, so no tenant can fill another's."""
        share = self._size // len(self.owners)
        used = self._held + self.store.used_bytes.copy()
        if used[owner] + size > share or used.total() + size > self._size:
            raise FolderFull(
                f"Files and batches may take {share / 1e6:,.1f} MB (--file-storage-size), and too "
                "little of that is left. Delete files that you no longer need."
            )
