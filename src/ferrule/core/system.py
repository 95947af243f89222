"""What differs between operating systems: CPU and memory limits, parent death, open files."""

import ctypes
import math
import os
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cpus(root: Path = ROOT) -> list[int]:
    """One CPU for each physical core that the affinity mask and the cgroup's quota allow."""
    cores = _cores(root)
    count = len(cores)
    for group in _cgroups(root, "cpu"):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdigit():
            count = min(count, max(1, math.floor(int(quota) / int(period))))
    return cores[:count]


def thread_cpus(threads: int | None) -> list[int]:
    """The CPU for each of so many threads, or of one a core; -1 leaves a thread unpinned.

    Only threads that fill the affinity mask are pinned. Fewer may have neighbours who chose the
    same cores.
    """
    cpus = usable_cpus()
    count = threads or len(cpus)
    return cpus if count == len(cpus) == len(_cores(ROOT)) else [-1] * count


def free_memory_bytes(root: Path = ROOT) -> int:
    """What this process can still take. Page cache counts as free: the system gives it up."""
    available_kb = _fields(root / "proc/meminfo").get("MemAvailable:")
    if available_kb is None:  # macOS compresses and swaps, and has no such figure
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    free = available_kb * 1024
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _fields(group / "memory.stat")
            kinds = ("active_file", "inactive_file")
            cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
            free = min(free, int(limit) - int(used) + cache)
    return max(free, 0)


def has_gpu(root: Path = ROOT) -> bool:
    """Whether NVIDIA's or AMD's driver is there, natively or under WSL. Loads no library."""
    return any((root / "dev" / name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def die_with_parent() -> None:
    """On Linux, be killed when the thread that started this process ends, even if stopped."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


def anonymous_file(size_bytes: int) -> int:
    """A descriptor to map here and in a child. On Linux it needs no writable folder."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("ferrule")
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp()
        Path(path).unlink()
    os.ftruncate(descriptor, size_bytes)
    return descriptor


def raise_open_file_limit() -> None:
    """Each client takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, and refuses more than OPEN_MAX.
    wanted = 10240 if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _cores(root: Path) -> list[int]:
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        cores.setdefault(_read(topology / "thread_siblings_list") or str(cpu), cpu)
    return list(cores.values())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it: the tightest of their limits holds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
