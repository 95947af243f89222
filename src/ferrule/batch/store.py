"""The server's folder of files and batches: an SQLite index, and the files' bytes beside it."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from ferrule.batch.disk import DatabaseFormat, open_database, storing
from ferrule.batch.objects import KEEP_S, BatchObject, FileObject, now
from ferrule.utils.errors import StartError

INDEX = "index.sqlite"
PRIVATE = 0o600
RECORD_BYTES = 16 << 10  # counted for each file and batch: its record, and its last disk block
_SCHEMA = """
    CREATE TABLE records (
        id TEXT PRIMARY KEY,
        owner TEXT,
        object TEXT,         -- 'file' or 'batch'
        purpose TEXT,
        name TEXT,           -- of a file's bytes, under files/
        size INTEGER,
        expires_at INTEGER,  -- 0 once it is deleted; null until a batch has ended
        needs TEXT,          -- the input of a batch that has not ended
        json BLOB
    );
    CREATE INDEX by_owner ON records (owner, object, id);
    CREATE INDEX by_expiry ON records (expires_at);
    CREATE INDEX by_need ON records (needs)
"""
FORMAT = DatabaseFormat("an index of batches", int.from_bytes(b"FrBI"), 1, _SCHEMA)
_VISIBLE = "owner = ? AND object = ? AND (expires_at IS NULL OR expires_at > ?)"

ObjectKind = Literal["file", "batch"]
_encode = msgspec.json.encode


class BatchStore:
    """One thread at a time may use it, and one process. Raises Unavailable or StartError."""

    def __init__(self, folder: Path) -> None:
        self.files, self._index = folder / "files", folder / INDEX
        self.used_bytes: Counter[str] = Counter()
        """By owner, without the uploads and the batches that are under way."""
        with storing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self._index.exists() and set(os.listdir(folder)) - {"lost+found"}:  # noqa: PTH208
                raise StartError(f"{folder} holds something else. Name an empty folder.")
        self._database = open_database(self._index, FORMAT, PRIVATE)
        try:
            with self._transaction():
                self.files.mkdir(0o700, exist_ok=True)
                self._remove_leftovers()
                query = "SELECT owner, sum(size) FROM records GROUP BY owner"
                self.used_bytes.update(dict(self._database.execute(query)))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def get(self, owner: str, kind: ObjectKind, id_: str) -> bytes | None:
        """The object as JSON. Another owner's id is an unknown one."""
        found = self._select("json", f"{_VISIBLE} AND id = ?", owner, kind, now(), id_)
        return found[0] if found else None

    def page(
        self, owner: str, kind: ObjectKind, purpose: str, after: str, rising: bool, limit: int
    ) -> list[tuple[str, bytes]]:
        """Ids with their objects, by age."""
        beyond, order = (">", "ASC") if rising else ("<", "DESC")
        query = (
            f"SELECT id, json FROM records WHERE {_VISIBLE} AND ? IN ('', purpose) "
            f"AND id {beyond} ? ORDER BY id {order} LIMIT ?"
        )
        values = owner, kind, now(), purpose, after or ("" if rising else "~"), limit
        with self._transaction():
            return self._database.execute(query, values).fetchall()

    def content(self, owner: str, file_id: str) -> BinaryIO | None:
        """The file, open, so that deleting it does not cut a download short."""
        found = self._select("name", f"{_VISIBLE} AND id = ?", owner, "file", now(), file_id)
        with storing(self.files):
            return (self.files / found[0].decode()).open("rb") if found else None

    def add_file(self, owner: str, file: FileObject, upload: Path) -> None:
        """Takes over the bytes of an upload."""
        with self._transaction() as added:
            upload.rename(self.files / file.id)
            added[owner] += self._insert_file(owner, file, file.id)

    def delete_file(self, owner: str, file_id: str) -> bool:
        """Its bytes stay until the batches that read it have ended."""
        with self._transaction():
            query = f"UPDATE records SET expires_at = 0 WHERE {_VISIBLE} AND id = ?"
            found = self._database.execute(query, [owner, "file", now(), file_id]).rowcount
        self.sweep()
        return bool(found)

    def add_batch(self, owner: str, batch: BatchObject) -> bool:
        """False unless its input is a file that this owner has uploaded."""
        stored = self.get(owner, "file", batch.input_file_id)
        if not stored or msgspec.json.decode(stored, type=FileObject).purpose != "batch":
            return False
        with self._transaction() as added:
            query = "INSERT INTO records VALUES (?, ?, 'batch', NULL, NULL, ?, NULL, ?, ?)"
            values = batch.id, owner, RECORD_BYTES, batch.input_file_id, _encode(batch)
            self._database.execute(query, values)
            added[owner] += RECORD_BYTES
        return True

    def update_batch(self, batch_id: str, encoded: bytes) -> None:
        with self._transaction():
            query = "UPDATE records SET json = ? WHERE id = ? AND needs IS NOT NULL"
            self._database.execute(query, [encoded, batch_id])

    def end_batch(self, owner: str, batch: BatchObject) -> None:
        """Makes files of the outputs that have any rows, and gives the batch their ids."""
        keep_s = batch.output_expires_after.seconds if batch.output_expires_after else KEEP_S
        journal, *outputs = self.paths_of(batch.id)
        unused = [journal]
        with self._transaction() as added:
            for path, field in zip(outputs, ("output_file_id", "error_file_id"), strict=True):
                if not (path.exists() and (size := path.stat().st_size)):
                    unused.append(path)
                    continue
                filename, until = f"{batch.id}_{path.suffix[1:]}.jsonl", now() + keep_s
                file = FileObject(
                    bytes=size, expires_at=until, filename=filename, purpose="batch_output"
                )
                added[owner] += self._insert_file(owner, file, path.name)
                setattr(batch, field, file.id)
            query = "UPDATE records SET json = ?, needs = NULL, expires_at = ? WHERE id = ?"
            self._database.execute(query, [_encode(batch), now() + KEEP_S, batch.id])
        _remove(unused)

    def unfinished(self) -> list[tuple[str, BatchObject]]:
        """Owners with their batches, the oldest first."""
        query = "SELECT owner, json FROM records WHERE needs IS NOT NULL ORDER BY id"
        with self._transaction():
            stored = self._database.execute(query).fetchall()
        return [(owner, msgspec.json.decode(json, type=BatchObject)) for owner, json in stored]

    def paths_of(self, batch_id: str) -> list[Path]:
        """Its journal, its output and its errors."""
        return [self.files / f"{batch_id}.{suffix}" for suffix in ("resume", "output", "error")]

    def sweep(self) -> None:
        """Removes what has expired or was deleted, unless a batch still needs it."""
        query = (
            "SELECT id, owner, name, size FROM records AS old WHERE expires_at <= ? "
            "AND NOT EXISTS (SELECT 1 FROM records WHERE needs = old.id)"
        )
        with self._transaction() as added:
            for id_, owner, name, size in self._database.execute(query, [now()]).fetchall():
                if name:  # before the commit, which may need the room
                    (self.files / name).unlink(missing_ok=True)
                self._database.execute("DELETE FROM records WHERE id = ?", [id_])
                added[owner] -= size

    @contextmanager
    def _transaction(self) -> Iterator[Counter[str]]:
        """Gives a count of the bytes that it adds, which holds once it is committed."""
        added: Counter[str] = Counter()
        with storing(self._index), self._database:
            yield added
        self.used_bytes.update(added)

    def _select(self, column: str, condition: str, *values: object) -> tuple[bytes] | None:
        query = f"SELECT CAST({column} AS BLOB) FROM records WHERE {condition}"
        with self._transaction():
            found: tuple[bytes] | None = self._database.execute(query, values).fetchone()
        return found

    def _insert_file(self, owner: str, file: FileObject, name: str) -> int:
        size = RECORD_BYTES + file.bytes
        values = file.id, owner, file.purpose, name, size, file.expires_at, _encode(file)
        self._database.execute(
            "INSERT INTO records VALUES (?, ?, 'file', ?, ?, ?, ?, NULL, ?)", values
        )
        return size

    def _remove_leftovers(self) -> None:
        """Uploads that a kill cut short, and the journals of batches that had just ended."""
        query = "SELECT coalesce(name, id) FROM records WHERE name NOT NULL OR needs NOT NULL"
        kept = {name for (name,) in self._database.execute(query)}
        _remove([p for p in self.files.iterdir() if p.name not in kept and p.stem not in kept])


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # The next start tries again.
            path.unlink()
