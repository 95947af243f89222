"""`ferrule check-env`: the versions and the machine, as `Name: value` lines for a bug report."""

import os
import platform
import re
import resource
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ferrule import __version__
from ferrule.cli.command import CommandParser
from ferrule.utils.errors import StartError
from ferrule.utils.system import ROOT, free_memory_bytes, usable_cpus

Facts = Iterator[tuple[str, object]]

MISSING = "Module Not Found"
OTHER_PACKAGES = ("transformers", "flashinfer-python", "deep-ep", "deep-gemm", "openai")
# Only these are shown: any other variable may hold a key.
VARIABLES = ("FERRULE_KERNELS", "FERRULE_SQUEEZE", "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "ROCM_HOME")
_FEATURE = re.compile(r"avx.*|amx.*|fma|f16c|asimd.*|sve2?|i8mm|bf16")


def run(arguments: Sequence[str]) -> None:
    about = "Show the versions and the machine, for a bug report."
    CommandParser("check-env", about).parse_flags(arguments)
    for facts in (_versions(), cpu_facts(), _kernels(), _limits(), _gpus(), _packages()):
        for name, value in facts:
            print(f"{name}: {value}")
    for name in VARIABLES:
        if name in os.environ:
            print(f"{name}: {os.environ[name]!r:.200}")


def _versions() -> Facts:
    yield "Ferrule", __version__
    yield "Python", f"{platform.python_version()} ({platform.python_implementation()})"
    yield "Platform", platform.platform()
    yield "PyTorch", _version("torch")


def cpu_facts(root: Path = ROOT) -> Facts:
    pairs = (line.partition(":") for line in _read(root / "proc/cpuinfo").splitlines())
    cpu = {name.strip().lower(): value.strip() for name, _, value in pairs}
    features = (cpu.get("flags") or cpu.get("features", "")).split()
    yield "CPU", cpu.get("model name") or platform.machine()
    yield "CPU features", " ".join(sorted(filter(_FEATURE.fullmatch, features))) or "none found"
    if "hypervisor" in features:
        yield "Hypervisor vendor", _read(root / "sys/class/dmi/id/sys_vendor") or "unknown"
    yield "Logical CPUs", os.cpu_count()
    yield "Usable cores", len(usable_cpus(root))
    nodes = (root / "sys/devices/system/node").glob("node[0-9]*")
    numbered = sorted((int(node.name.removeprefix("node")), node) for node in nodes)
    yield "NUMA nodes", len(numbered) or 1
    for number, node in numbered:
        yield f"NUMA node {number} CPUs", _read(node / "cpulist") or "none"


def _kernels() -> Facts:
    try:
        from ferrule.backends.cpu import _native, kernels

        yield "Kernel sets", " ".join(_native.kernel_sets())
        yield "Kernels", kernels.choose_kernels()
    except (ImportError, StartError) as error:  # A broken install is when this report is needed.
        yield "Kernels", f"none ({error})"


def _limits() -> Facts:
    yield "Memory", f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 1e9:.1f} GB"
    yield "Memory available", f"{free_memory_bytes() / 1e9:.1f} GB"
    if mode := re.search(r"\[(\w+)]", _read(ROOT / "sys/kernel/mm/transparent_hugepage/enabled")):
        yield "Transparent huge pages", mode[1]
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    for kind, limit in zip(("soft", "hard"), open_files, strict=True):
        yield f"ulimit {kind}", "unlimited" if limit == resource.RLIM_INFINITY else limit


def _gpus() -> Facts:
    """Asks the vendors' tools, since torch may be missing or be the thing that is broken."""
    query = "--query-gpu=index,name,compute_cap,memory.total,driver_version"
    rows = [line.split(", ") for line in _output("nvidia-smi", query, "--format=csv,noheader")]
    gpus = [row for row in rows if len(row) == 5]
    yield "CUDA available", bool(gpus)
    alike: dict[tuple[str, ...], list[str]] = {}
    for index, *kind, _ in gpus:
        alike.setdefault(tuple(kind), []).append(index)
    for (name, capability, memory), indices in alike.items():
        label = f"GPU {','.join(indices)}"
        yield label, name
        yield f"{label} Compute Capability", capability
        yield f"{label} Memory", memory
    if gpus:
        yield "CUDA Driver Version", gpus[0][-1]
        yield "NVCC", next((s for s in _output("nvcc", "--version") if "release" in s), "not found")
        yield "NVIDIA Topology", _block(_output("nvidia-smi", "topo", "-m"))
    if (ROOT / "dev/kfd").exists():
        yield "ROCM available", True
        yield "HIPCC", next(iter(_output("hipcc", "--version")), "not found")
        yield "AMD GPUs", _block(_output("rocm-smi", "--showproductname"))
        yield "AMD Topology", _block(_output("rocm-smi", "--showtopotype"))


def _packages() -> Facts:
    needs: dict[str, list[str]] = {}  # by extra; "" for what is always needed
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("ferrule") or ():
            extra = re.search(r"extra == ['\"]([\w-]+)", requirement)
            name = re.split(r"[^\w.-]", requirement)[0]
            needs.setdefault(extra[1] if extra else "", []).append(name)
    whole = (extra for extra, names in needs.items() if MISSING not in map(_version, names))
    yield "Extras installed", ", ".join(filter(None, whole)) or "none"
    for name in sorted({*OTHER_PACKAGES}.union(*needs.values()) - {"torch"}):
        yield name, _version(name)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return MISSING


def _output(tool: str, *arguments: str) -> list[str]:
    """Its lines; none if it is missing, fails or hangs."""
    with suppress(OSError, subprocess.SubprocessError):
        if path := shutil.which(tool):
            done = subprocess.run([path, *arguments], capture_output=True, timeout=20, check=True)
            return re.sub(r"\x1b\[[0-9;]*m", "", done.stdout.decode(errors="replace")).splitlines()
    return []


def _block(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines if line.strip()) or "unknown"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
