"""`ferrule check-env` tells the truth about the machine, and keeps secrets."""

import os
import platform
import subprocess
import sys

import numpy as np

from ferrule.backends.cpu.kernels import choose_kernels
from ferrule.cli.check_env import cpu_facts
from ferrule.cli.main import main

NVIDIA_SMI = r"""#!/bin/sh
if [ "$1" = topo ]; then printf '\033[4mGPU0 GPU1\033[0m\nGPU0 X NV18\n'; exit; fi
echo '0, NVIDIA H100, 9.0, 81559 MiB, 570.1'
echo '1, NVIDIA H100, 9.0, 81559 MiB, 570.1'
"""


def facts(text):
    return dict(line.split(": ", 1) for line in text.splitlines() if not line.startswith(" "))


def test_it_reports_versions_and_kernels_and_no_key():
    keys = dict.fromkeys(("HF_TOKEN", "OPENAI_API_KEY", "FERRULE_API_KEY"), "hunter2")
    command = [sys.executable, "-m", "ferrule.check_env"]
    text = subprocess.check_output(command, env=os.environ | keys, text=True)

    found = facts(text)
    assert found["Python"].startswith(platform.python_version())
    assert (found["numpy"], found["Kernels"]) == (np.__version__, choose_kernels())
    assert "parquet" in found["Extras installed"]
    assert "hunter2" not in text


def test_it_groups_like_gpus_and_outlives_a_bad_setting(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FERRULE_KERNELS", "abacus")

    assert main(["check-env"]) == 0

    text = capsys.readouterr().out
    found = facts(text)
    assert (found["GPU 0,1"], found["GPU 0,1 Compute Capability"]) == ("NVIDIA H100", "9.0")
    assert "NVIDIA Topology: \n  GPU0 GPU1\n  GPU0 X NV18\n" in text
    assert found["Kernels"].startswith("none (FERRULE_KERNELS='abacus'")


def test_it_reads_features_and_numa_nodes(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("model name\t: Abacus 9\nflags\t: fpu fma avx2 sse\n")
    for number, cpus in enumerate(["0-3", "4-7"]):
        (node := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(cpus)

    found = dict(cpu_facts(tmp_path))

    assert (found["CPU"], found["CPU features"]) == ("Abacus 9", "avx2 fma")
    assert (found["NUMA nodes"], found["NUMA node 1 CPUs"]) == (2, "4-7")
