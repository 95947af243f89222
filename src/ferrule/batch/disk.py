"""How a job uses the disk: from a thread of its own, in SQLite, with errors fit to show."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from ferrule.utils.errors import StartError, Unavailable

Value = TypeVar("Value")


class DiskThread:
    """Runs blocking work in the order given. Work runs to its end even if its caller is cancelled.

    So what that work puts in `held` is always closed, as the last thing that the thread does.
    """

    def __init__(self) -> None:
        self.held = ExitStack()
        self._thread = ThreadPoolExecutor(1, "batch")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def call(self, work: Callable[..., Value], *arguments: Any) -> Value:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work, *arguments)))

    async def close(self) -> None:
        try:
            await self.call(self.held.close)
        finally:
            self._thread.shutdown(wait=False)


class DatabaseFormat(NamedTuple):
    name: str
    application_id: int  # SQLite's mark for a program's own files
    version: int
    schema: str


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Raises Unavailable for what may pass, such as a full disk, and StartError for damage."""
    try:
        yield
    except OSError as error:
        raise Unavailable(f"Cannot write {path}: {error.strerror}.") from None
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise Unavailable(f"Another process is using {path}.") from None
        raise Unavailable(f"Cannot write {path}: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise StartError(f"{path} is damaged, or is not Ferrule's: {error}.") from None


def open_database(path: Path, form: DatabaseFormat, mode: int) -> sqlite3.Connection:
    """Creates it if need be. No other process can open it until it is closed or this one ends."""
    with storing(path), ExitStack() as undo:
        with suppress(FileExistsError):  # SQLite would choose the permissions itself.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
        database = sqlite3.connect(path, timeout=0, check_same_thread=False)
        undo.callback(database.close)
        # This also keeps the write-ahead log out of shared memory, which network disks lack.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        found, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (found or tables):
            database.executescript(
                f"PRAGMA auto_vacuum = FULL; BEGIN; PRAGMA application_id = {form.application_id};"
                f"PRAGMA user_version = {form.version}; {form.schema}; COMMIT"
            )
        elif found != form.application_id:
            raise StartError(f"{path} is not {form.name} of Ferrule's, and is left as it is.")
        elif version > form.version:
            raise StartError(
                f"{path} is {form.name} of format version {version}, and this release reads up "
                f"to {form.version}. Upgrade Ferrule."
            )
        database.executescript("PRAGMA journal_mode = WAL; BEGIN EXCLUSIVE; COMMIT")
        undo.pop_all()
        return database
