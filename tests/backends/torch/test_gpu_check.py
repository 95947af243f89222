"""`make gpu-check` works before there is a GPU, without the packages that it claims not to need."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton has no build for this system")

UNNEEDED = ("starlette", "uvicorn", "llguidance", "jsonschema")


def test_with_tiny_shapes(tmp_path):
    blocker = f"import sys; sys.modules.update(dict.fromkeys({UNNEEDED!r}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    arguments = (
        "ARGS=--tiny --tests 'test_an_activation_as_a_gate_alone_and_in_a_product or head_size'"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OUT": str(tmp_path)}

    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, check=True)

    figures = json.loads((tmp_path / "gpu-check.json").read_text())
    assert figures["tests"]["passed"] >= 5
    assert "triton attention, graphs up to 3 rows" in figures["executor"]
    assert figures["one_stream"]["decode_tokens_per_s"] > 0
    assert figures["batch_3"]["device_idle_share"] < 1
