"""Which executor and which weights a start chooses, and what it says about the choice."""

import logging
import shutil

import pytest
import torch

from ferrule.backends import devices
from ferrule.protocol.request import Logprobs, Request
from ferrule.utils.errors import StartError
from tests.support.driver import Driver


@pytest.fixture
def start(tiny_llama, caplog, monkeypatch):
    """Starts on a machine that has a GPU's driver, and in which torch finds no GPU."""
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def start(**options):
        with (
            caplog.at_level(logging.WARNING, "ferrule"),
            Driver(tiny_llama, **{"executor": "auto"} | options) as driver,
        ):
            assert driver.executor.description.startswith("cpu,")
        return caplog.messages

    return start


def test_a_gpu_without_the_extra_is_pointed_out(start, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)

    (line,) = start()

    assert "has a GPU" in line
    assert "pip install '.[cuda]'" in line
    for options in ({"device": "cuda"}, {"executor": "torch"}):
        with pytest.raises(StartError, match=r"pip install '.\[cuda\]'"):
            start(**options)


def test_a_torch_that_cannot_use_the_gpu_is_pointed_out(start, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: True)

    assert torch.__version__ in start()[0]
    with pytest.raises(StartError, match="--device cuda cannot be used, since torch"):
        start(device="cuda")


def test_asking_for_the_cpu_says_nothing_of_the_gpu(start):
    assert start(device="cpu", enable_deterministic_inference=True) == []


def test_gpu_flags_cost_one_line_on_the_cpu(start):
    assert start(device="cpu", attention_backend="flashinfer", disable_cuda_graph=True) == [
        "Ignoring --attention-backend, --disable-cuda-graph: the model runs on the CPU."
    ]


def test_a_backend_that_we_lack_costs_one_line(start):
    assert start(device="cpu", attention_backend="fa3") == [
        "Ignoring --attention-backend fa3: using auto."
    ]


def test_dummy_weights_need_only_a_config_and_are_alike_on_both_executors(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    scores = []
    for executor in ("native", "torch"):
        with Driver(tmp_path, load_format="dummy", executor=executor) as driver:
            (answer,) = driver.run(Request(list(range(30)), 0, logprobs=Logprobs(prompt_start=1)))
        scores.append([score.logprob for score in answer.prompt_scores])

    assert max(scores[0]) - min(scores[0]) > 0.3
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
