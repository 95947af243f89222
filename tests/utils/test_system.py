"""CPU and memory limits, read from a made-up file system."""

import os

import pytest

from ferrule.utils.system import free_memory_bytes, numa_nodes, thread_cpus, usable_cpus

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"}
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n"}
GROUP = "sys/fs/cgroup"
# A group within a container, whose own group is the root of each mount.
MOUNTS = {
    "proc/self/cgroup": "5:memory:/docker/x/job\n3:cpuacct,cpu:/docker/x/job\n0::/\n",
    "proc/self/mountinfo": (
        "20 1 0:5 / / rw shared:1 - overlay overlay rw\n"
        f"31 20 0:27 /docker/x /{GROUP}/memory ro master:9 - cgroup cgroup rw,memory\n"
        f"32 20 0:28 /docker/x /{GROUP}/cpu,cpuacct ro - cgroup cgroup rw,cpuacct,cpu\n"
    ),
}


def root(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8000 * 1024),
        (
            V2 | {f"{GROUP}/pod/app/memory.max": "max", f"{GROUP}/pod/app/memory.current": "5"},
            8192000,
        ),
        (
            V2
            | {
                f"{GROUP}/pod/memory.max": "5000\n",
                f"{GROUP}/pod/memory.current": "3000\n",
                f"{GROUP}/pod/memory.stat": "anon 2500\nactive_file 100\ninactive_file 400\n",
            },
            2500,
        ),
        (
            V1
            | {
                f"{GROUP}/memory/memory.limit_in_bytes": "7000",
                f"{GROUP}/memory/memory.usage_in_bytes": "1000",
            },
            6000,
        ),
        (
            V2
            | {
                f"{GROUP}/pod/app/memory.max": "9000",
                f"{GROUP}/pod/app/memory.current": "1000",
                f"{GROUP}/pod/memory.max": "max",
                f"{GROUP}/pod/memory.high": "4000",
                f"{GROUP}/pod/memory.current": "1500",
            },
            2500,
        ),
        (
            V1
            | {
                f"{GROUP}/memory/memory.limit_in_bytes": "9223372036854771712",
                f"{GROUP}/memory/memory.usage_in_bytes": "1000",
                f"{GROUP}/memory/memory.stat": "cache 0\nhierarchical_memory_limit 4000\n",
            },
            3000,
        ),
        (
            MOUNTS
            | {
                f"{GROUP}/memory/job/memory.limit_in_bytes": "3000",
                f"{GROUP}/memory/job/memory.usage_in_bytes": "1000",
            },
            2000,
        ),
    ],
)
def test_free_memory_is_the_tightest_limit_on_the_way_up(tmp_path, files, free):
    assert free_memory_bytes(root(tmp_path, MEMINFO | files)) == free


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, [0, 1, 4, 5]),
        (V2 | {f"{GROUP}/pod/cpu.max": "max 100000"}, [0, 1, 4, 5]),
        (V2 | {f"{GROUP}/pod/cpu.max": "250000 100000"}, [0, 1]),
        (V2 | {f"{GROUP}/cpu.max": "10000 100000"}, [0]),
        (
            V1
            | {
                f"{GROUP}/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                f"{GROUP}/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [0, 1, 4],
        ),
        (
            MOUNTS
            | {
                f"{GROUP}/cpu,cpuacct/job/cpu.cfs_quota_us": "-1",
                f"{GROUP}/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                f"{GROUP}/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                f"{GROUP}/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [0, 1],
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings
                for cpu, siblings in {0: "0,4", 4: "0,4", 1: "1,5", 5: "1,5"}.items()
            },
            [0, 1],
        ),
    ],
)
def test_threads_follow_the_mask_the_cores_and_the_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5}, raising=False)

    assert usable_cpus(root(tmp_path, files)) == cpus


def machine(tmp_path, monkeypatch, cpus, **columns):
    """Each column has a value for each CPU, or None where its file is missing."""
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)), raising=False)
    names = {
        "siblings": "topology/thread_siblings_list",
        "capacity": "cpu_capacity",
        "l3": "cache/index3/level",
        "node": "node{}/cpulist",
    }
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/{names[column].format(value)}": f"{value}\n"
        for column, values in columns.items()
        for cpu, value in enumerate(values)
        if value is not None
    }
    return root(tmp_path, files)


def test_a_nodes_threads_are_together_and_one_to_a_core(tmp_path, monkeypatch):
    siblings = ["0,4", "1,5", "2,6", "3,7"] * 2
    made = machine(tmp_path, monkeypatch, 8, siblings=siblings, node=[0, 1] * 4)

    assert thread_cpus(None, root=made) == ([], [0, 2, 1, 3])
    assert numa_nodes([0, 2, 1, 3], made) == [0, 0, 1, 1]
    assert thread_cpus(None, 1, 2, made) == ([1, 3], [1, 3])
    assert numa_nodes(thread_cpus(3, root=made)[1], made) == [0, 0, 0]


def test_efficiency_cores_come_last_and_low_power_ones_not_at_all(tmp_path, monkeypatch):
    siblings = [0, "1-2", "1-2", "3-4", "3-4", 5, 6, 7]
    made = machine(tmp_path, monkeypatch, 8, siblings=siblings, l3=[3] * 6)
    root(made, {"sys/devices/cpu_atom/cpus": "0,5-7\n"})

    assert thread_cpus(None, root=made) == ([], [1, 3, 0, 5])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {6, 7})
    assert usable_cpus(made) == [6, 7]


def test_little_cores_are_left_out_unless_asked_for(tmp_path, monkeypatch):
    made = machine(tmp_path, monkeypatch, 6, capacity=[400, 400, 400, 870, 870, 1024])

    assert thread_cpus(None, root=made) == ([], [5, 3, 4])
    assert thread_cpus(6, root=made) == ([], [-1] * 6)
