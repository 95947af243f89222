"""The tiered cache's files: one for each entry, in a folder that a user's servers may share.

Whatever goes wrong with a file is a miss. Writers take turns under a lock on the usage file, which
counts the folder's bytes. Readers take no lock, since a file never changes once it has its name.
"""

import errno
import fcntl
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest, xxh3_128

from ferrule.config.settings import Settings
from ferrule.utils.files import cache_folder

FORMAT_VERSION = 1
HEADER = struct.Struct("<8sQ16s")  # MAGIC, the version, and a checksum of the name and the data
MAGIC = b"FERRULKV"
USAGE = struct.Struct("<QQ")  # the bytes of all entries, and that number's checksum
USAGE_FILE, PARTIAL_FILE = "usage", ".partial"
ENTRY_FILE = re.compile(r"v[0-9]+-[0-9a-f]{66}")
BLOCK_BYTES = 4096  # A file counts as whole blocks.
SPARE_DISK_BYTES = 2**30  # that the cache leaves free
KEPT_SHARE = 0.9  # of the limit, after an eviction, which has to list the whole folder
# Neither a link nor a pipe that has an entry's name may lead elsewhere or block.
PLAIN = os.O_NOFOLLOW | os.O_NONBLOCK


def storage_folder(settings: Settings) -> Path:
    """A folder that the operator names may be open to others, as /tmp is, so ours lies within."""
    if settings.hicache_storage_dir:
        return Path(settings.hicache_storage_dir, f"ferrule-{os.getuid()}")
    return cache_folder("kv")


class PageFiles:
    """Any thread may call any method. They raise OSError, and nothing else."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self._limit_bytes = folder, limit_bytes

    def existing(self, names: Iterable[bytes], stop_at_gap: bool = False) -> list[bytes]:
        found = []
        with self._opened() as folder:
            for name in names:
                if os.access(_file_name(name), os.F_OK, dir_fd=folder):
                    found.append(name)
                elif stop_at_gap:
                    break
        return found

    def read(self, name: bytes, buffers: list[memoryview]) -> None:
        """A file that is not what its name says is deleted."""
        with self._opened() as folder:
            descriptor = os.open(_file_name(name), os.O_RDONLY | PLAIN, dir_fd=folder)
            try:
                header = os.read(descriptor, HEADER.size)
                is_whole = all(os.readv(descriptor, [b]) == len(b) for b in buffers)
            finally:
                os.close(descriptor)
            if not is_whole or header != _header(name, buffers):
                # The usage stays too high, which is safe, until the next eviction counts again.
                os.unlink(_file_name(name), dir_fd=folder)
                raise OSError(errno.EBADMSG, "A file is damaged")

    def write(self, name: bytes, buffers: list[memoryview]) -> None:
        header = _header(name, buffers)
        size = _in_blocks(HEADER.size + sum(map(len, buffers)))
        if size > self._limit_bytes:
            raise OSError(errno.EFBIG, "An entry is larger than --hicache-storage-size")
        with self._opened() as folder, _locked(folder) as usage:
            used = _read_usage(usage)
            if used is None:
                used = _evict(folder, self._limit_bytes)
            disk = os.fstatvfs(folder)
            room = disk.f_bavail * disk.f_frsize - SPARE_DISK_BYTES
            if (limit := min(self._limit_bytes, used + room)) < size:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            if used + size > limit:
                used = _evict(folder, int(limit * KEPT_SHARE) - size)
            _write_usage(usage, used + size)  # first, so that a kill cannot leave it too low
            try:
                _write_file(folder, _file_name(name), [memoryview(header), *buffers])
            except OSError:
                _write_usage(usage, used)
                raise

    def touch(self, names: list[bytes]) -> list[bytes]:
        """Marks files as used, in this order. Gives the names that have none."""
        missing = []
        with self._opened() as folder:
            for name in names:
                now = time.time_ns()  # The file system's own clock is too coarse for an order.
                try:
                    os.utime(_file_name(name), ns=(now, now), dir_fd=folder, follow_symlinks=False)
                except FileNotFoundError:
                    missing.append(name)
        return missing

    def clear(self) -> None:
        with self._opened() as folder, _locked(folder) as usage:
            _write_usage(usage, _evict(folder, 0))

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Opened for each job, since the folder is safe to delete at any time."""
        flags = os.O_RDONLY | os.O_DIRECTORY
        try:
            folder = os.open(self.folder, flags)
        except FileNotFoundError:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(self.folder, flags)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise OSError(errno.EPERM, "The folder must be this user's own, with mode 700")
            yield folder
        finally:
            os.close(folder)


def _file_name(name: bytes) -> str:
    return f"v{FORMAT_VERSION}-{name.hex()}"


def _header(name: bytes, buffers: list[memoryview]) -> bytes:
    """The checksum covers the name, so that no file can pass for another."""
    checksum = xxh3_128(name)
    for buffer in buffers:
        checksum.update(buffer)
    return HEADER.pack(MAGIC, FORMAT_VERSION, checksum.digest())


def _in_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


@contextmanager
def _locked(folder: int) -> Iterator[int]:
    usage = os.open(USAGE_FILE, os.O_RDWR | os.O_CREAT | PLAIN, 0o600, dir_fd=folder)
    try:
        fcntl.flock(usage, fcntl.LOCK_EX)
        yield usage
    finally:
        os.close(usage)


def _usage_record(used: int) -> bytes:
    return USAGE.pack(used, xxh3_64_intdigest(used.to_bytes(8, "little")))


def _read_usage(usage: int) -> int | None:
    record = os.pread(usage, USAGE.size, 0)
    used = int.from_bytes(record[:8], "little")
    return used if record == _usage_record(used) else None


def _write_usage(usage: int, used: int) -> None:
    os.pwrite(usage, _usage_record(used), 0)


def _write_file(folder: int, name: str, parts: list[memoryview]) -> None:
    """Only the lock's holder writes, so one temporary name serves all, and a kill leaks nothing.

    There is no fsync: what a power cut leaves of a file fails its checksum.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | PLAIN
    try:
        with os.fdopen(os.open(PARTIAL_FILE, flags, 0o600, dir_fd=folder), "wb") as file:
            file.writelines(parts)
        os.replace(PARTIAL_FILE, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        with suppress(OSError):
            os.unlink(PARTIAL_FILE, dir_fd=folder)
        raise


def _evict(folder: int, most_bytes: int) -> int:
    """Deletes the least recently used entries over `most_bytes`, and gives the bytes left."""
    with suppress(FileNotFoundError):
        os.unlink(PARTIAL_FILE, dir_fd=folder)
    files = []
    with os.scandir(folder) as listing:
        for file in listing:
            with suppress(FileNotFoundError):
                if ENTRY_FILE.fullmatch(file.name) and not file.is_dir(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, _in_blocks(status.st_size or 1), file.name))
    used = sum(size for _, size, _ in files)
    for _, size, name in sorted(files, key=lambda file: file[0]):
        if used <= most_bytes:
            break
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        used -= size
    return used
