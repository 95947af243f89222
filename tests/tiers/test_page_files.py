"""The tiered cache's files are whole, private and bounded, or else they are a miss."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from types import SimpleNamespace

import pytest

from ferrule.memory import page_files
from ferrule.memory.page_files import HEADER, SPARE_DISK_BYTES, PageFiles

FILE_BYTES = 8192


def name_of(number):
    return sha256(bytes(number)).digest() + b"\0"


def content(number):
    data = random.Random(number).randbytes(FILE_BYTES - HEADER.size)
    return [memoryview(data[:1000]), memoryview(data[1000:])]


def read(files, number):
    buffers = [memoryview(bytearray(len(part))) for part in content(number)]
    try:
        files.read(name_of(number), buffers)
    except OSError:
        return None
    return buffers


def fill(files, numbers):
    for number in numbers:
        files.write(name_of(number), content(number))


def path_of(files, number):
    return files.folder / f"v1-{name_of(number).hex()}"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("v1-*"))


@pytest.fixture
def files(tmp_path):
    return PageFiles(tmp_path / "kv", 20 * FILE_BYTES)


def test_a_file_gives_back_its_bytes_and_is_private(files):
    fill(files, [1])

    assert (read(files, 1), read(files, 2)) == (content(1), None)
    assert [
        path for path in (files.folder, *files.folder.iterdir()) if path.stat().st_mode & 0o77
    ] == []


def flip(offset):
    def damage(path, other):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = {
    "magic": flip(0),
    "version": flip(8),
    "checksum": flip(20),
    "data": flip(-1),
    "cut": lambda path, other: os.truncate(path, 5000),
    "empty": lambda path, other: os.truncate(path, 0),
    "another entry": lambda path, other: shutil.copyfile(other, path),
    "link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    "pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "no folder": lambda path, other: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_miss_until_it_is_written_again(files, damage):
    fill(files, [1, 2])
    DAMAGE[damage](path_of(files, 1), path_of(files, 2))

    assert read(files, 1) is None
    fill(files, [1])
    assert read(files, 1) == content(1)


def test_a_folder_that_others_can_enter_is_not_used(files):
    fill(files, [1])
    files.folder.chmod(0o755)

    assert read(files, 1) is None
    with pytest.raises(OSError, match="mode 700"):
        fill(files, [2])


def test_the_least_recently_used_go_first_and_other_files_stay(files):
    fill(files, range(20))
    (notes := files.folder / "notes.txt").write_text("mine")
    assert files.touch([name_of(number) for number in (*range(1, 20), 0, 99)]) == [name_of(99)]

    fill(files, [20])

    assert [number for number in range(21) if not read(files, number)] == [1, 2, 3]
    files.clear()
    assert (stored_bytes(files.folder), notes.read_text()) == (0, "mine")


def test_servers_that_share_a_folder_hold_its_limit_together(files, monkeypatch):
    sizes, write_file = [], page_files._write_file

    def measured(*arguments):
        write_file(*arguments)
        sizes.append(stored_bytes(files.folder))

    monkeypatch.setattr(page_files, "_write_file", measured)
    servers = [PageFiles(files.folder, 20 * FILE_BYTES) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, servers, [range(n, 120, 4) for n in range(4)]))
    (files.folder / "usage").write_bytes(bytes(16))
    fill(files, range(200, 210))

    assert max(sizes) == 20 * FILE_BYTES


def test_a_disk_that_fills_keeps_its_spare_room_and_no_part_of_a_file(files, monkeypatch):
    def disk(room):
        return lambda _: SimpleNamespace(f_bavail=SPARE_DISK_BYTES + room, f_frsize=1)

    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstatvfs", disk(100))
        with pytest.raises(OSError, match="nearly full"):
            fill(files, [1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_space)
        with pytest.raises(OSError, match="No space"):
            fill(files, [1])

    assert [path.name for path in files.folder.iterdir()] == ["usage"]
