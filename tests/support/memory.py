"""What Linux says that a server and its workers take."""

import re
from pathlib import Path

# Ferrule keeps its KV out of core dumps, so those mappings have the flag `dd`.
_KV = re.compile(r"^Rss: +(\d+) kB\n(?:(?!VmFlags).*\n)*VmFlags:.* wr .* dd\b", re.MULTILINE)


def _family(process):
    return [process, *process.children(recursive=True)]


def resident_bytes(process):
    return sum(member.memory_info().rss for member in _family(process))


def kv_bytes(process):
    maps = (Path(f"/proc/{member.pid}/smaps").read_text() for member in _family(process))
    return sum(1024 * int(kb) for text in maps for kb in _KV.findall(text))
