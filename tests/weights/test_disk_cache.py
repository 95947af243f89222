"""Weights that were quantized at load come back from disk bit for bit, or are quantized again."""

import errno
import json
import os
import random
import shutil
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule.protocol.request import Logprobs, Request
from ferrule.weights import disk_cache
from ferrule.weights.disk_cache import WeightCache
from ferrule.weights.integers import INT4, IntegerQuantizer
from ferrule.weights.quantize import FloatQuantizer
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver
from tests.support.random_drafts import write_draft

REQUEST = Request(list(range(3, 40)), 6, logprobs=Logprobs(prompt_start=1))
TENSORS = {
    f"tensor {n}": INT4(np.random.default_rng(n).standard_normal((40, 96), np.float32))
    for n in range(3)
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "SPARE_DISK_BYTES", 0)
    return tmp_path / "cache/ferrule/weights"


def written():
    for thread in threading.enumerate():
        if thread.name == "weight-cache":
            thread.join()


@pytest.fixture
def start(monkeypatch):
    """Gives a model's answer, and how many tensors had to be quantized for it."""
    calls = []
    for kind in (IntegerQuantizer, FloatQuantizer):
        real = kind.__call__
        monkeypatch.setattr(kind, "__call__", lambda *a, real=real: calls.append(1) or real(*a))

    def start(model, **options):
        calls.clear()
        with Driver(model, **{"quantization": "int4", "cpu_threads": 1} | options) as driver:
            (answer,) = driver.run(REQUEST)
        written()
        return answer, len(calls)

    return start


def opened(key="model", limit_bytes=10**6):
    return WeightCache(lambda: key, True, limit_bytes, 1)


def load(*how, keep=True, **named):
    """As a start does. Gives the number of hits, each of which is right."""
    cache, hits = opened(*how, **named), 0
    for name, tensor in TENSORS.items():
        if kept := cache.get(name):
            np.testing.assert_equal(vars(kept), vars(tensor))
            hits += 1
        else:
            cache.put(name, tensor)
    cache.close(keep)
    written()
    return hits


def stacked_experts(path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    write_llama(path, architectures=["GraniteMoeForCausalLM"], model_type="granitemoe", **experts)
    tensors = {k: v for k, v in load_file(path / "model.safetensors").items() if "mlp" not in k}
    shapes = {"input_linear": (4, 320, 64), "output_linear": (4, 64, 160), "router.layer": (4, 64)}
    rng = np.random.default_rng(0)
    for layer in range(2):
        for name, shape in shapes.items():
            values = (rng.standard_normal(shape) / 8).astype(ml_dtypes.bfloat16)
            tensors[f"model.layers.{layer}.block_sparse_moe.{name}.weight"] = values
    save_file(tensors, path / "model.safetensors")
    return path


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8", "mxfp4"])
@pytest.mark.parametrize("write", [write_llama, stacked_experts])
def test_a_second_start_quantizes_nothing_and_gives_the_same_bits(
    tmp_path, start, write, quantization
):
    model = write(tmp_path / "model")
    answer, count = start(model, quantization=quantization)
    assert count > 10
    assert start(model, quantization=quantization) == (answer, 0)


def test_the_torch_executor_has_entries_of_its_own(tmp_path, start):
    model = write_llama(tmp_path / "model")
    _, count = start(model)
    answer, again = start(model, executor="torch")
    assert again == count
    assert start(model, executor="torch") == (answer, 0)


def test_a_draft_is_kept_beside_its_target(tmp_path, start):
    model = write_llama(tmp_path / "model")
    write_draft(tmp_path / "draft", model, "EAGLE")
    (tmp_path / "map").write_text(json.dumps(list(range(0, 512, 4))))
    draft = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": tmp_path / "draft"}
    draft["speculative_token_map"] = tmp_path / "map"
    answer, count = start(model, **draft)
    assert count > start(model, weight_cache_size=0)[1]
    assert start(model, **draft) == (answer, 0)
    (tmp_path / "map").write_text(json.dumps(list(range(1, 512, 4))))
    assert start(model, **draft) == (answer, 1)


def test_each_rank_gets_its_own_shard_back(tmp_path, start, folder):
    model = write_llama(tmp_path / "model", hidden_size=256, intermediate_size=512)
    start(model)
    answer, count = start(model, tp_size=2)
    assert count
    assert start(model, tp_size=2) == (answer, 0)
    assert len(list(folder.glob("v1-*"))) == 3


def test_other_weights_in_the_same_place_are_a_miss(tmp_path, start):
    first, count = start(write_llama(tmp_path / "model"))
    model = write_llama(tmp_path / "model", seed=1)
    answer, _ = start(model, weight_cache_size=0)
    assert start(model) == (answer, count)
    assert answer != first


def test_a_size_of_0_reads_and_writes_nothing(tmp_path, start, folder):
    model = write_llama(tmp_path / "model")
    uncached = start(model, weight_cache_size=0)
    assert not folder.exists()
    assert start(model) == uncached
    assert start(model, weight_cache_size=0) == uncached


def test_any_damage_is_a_miss_and_is_mended(folder):
    load()
    (path,) = folder.iterdir()
    whole, rng = path.read_bytes(), random.Random(0)
    places = [*rng.sample(range(len(whole)), 60), *range(len(whole) - 16, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, b"", whole[:7], whole[:-1], whole[100:], bytes(len(whole))]:
        shutil.rmtree(folder)
        folder.mkdir()
        path.write_bytes(damaged)
        assert load() < len(TENSORS)
        load()
        assert load() == len(TENSORS)


def test_another_models_file_is_a_miss(folder):
    load("other")
    (path,) = folder.iterdir()
    path.rename(folder / path.name.replace("other", "model"))
    assert load() == 0


def test_the_least_recently_used_file_goes_first(folder):
    for age, key in enumerate(["used", "unused"]):
        load(key)
        os.utime(path := next(folder.glob(f"v1-{key}-*")), (age, age))
    limit_bytes = 5 * path.stat().st_size // 2
    load("used", limit_bytes)
    load("new", limit_bytes)
    assert {path.name.split("-")[1] for path in folder.iterdir()} == {"used", "new"}


def test_a_model_over_the_limit_is_kept_in_part(folder):
    assert [load(limit_bytes=7500) for _ in range(3)] == [0, 2, 2]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 7500


def test_a_slow_disk_holds_up_no_load_and_later_starts_add_the_rest(monkeypatch):
    disk, write = threading.Event(), disk_cache._write_tensor
    monkeypatch.setattr(disk_cache, "BACKLOG_BYTES", 1)
    monkeypatch.setattr(disk_cache, "_write_tensor", lambda *a: disk.wait() and write(*a))
    cache = opened()
    for name, tensor in TENSORS.items():
        cache.put(name, tensor)
    cache.close(keep=True)
    disk.set()
    written()
    assert load() == 1
    load()
    assert load() == 3


@pytest.mark.parametrize("fault", ["full", "nearly full", "no folder", "failed start"])
def test_a_write_that_cannot_end_leaves_nothing(folder, monkeypatch, fault):
    def full(file, _):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(disk_cache, "_write_tensor", full)
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    elif fault == "no folder":  # Unlike a read-only one, this stops root too.
        folder.parent.mkdir(parents=True)
        folder.touch()
    assert [load(keep=fault != "failed start") for _ in range(2)] == [0, 0]
    assert not list(folder.glob("*"))


def test_two_starts_at_once_leave_one_file_and_a_killed_one_none(folder):
    folder.mkdir(parents=True)
    (folder / ".killed.partial").write_bytes(b"half")
    caches = [opened(), opened()]
    for cache in caches:
        for name, tensor in TENSORS.items():
            cache.put(name, tensor)
    for cache in caches:
        cache.close(keep=True)
    written()
    assert len(list(folder.iterdir())) == 1
    assert load() == len(TENSORS)
