"""An adapter that cannot be served as PEFT would serve it is refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule.config.options import settings_from
from ferrule.protocol.controls import Conclude, LoadAdapter, Prepare
from ferrule.protocol.executor import ControlError
from ferrule.utils.errors import StartError
from ferrule.weights.adapters import adapter_digest, find_adapter, find_first_adapters
from tests.backends.torch.traffic import request
from tests.support.adapters import load_adapter, with_adapter, write_adapter
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver
from tests.support.hub import running_hub

Q = "base_model.model.model.layers.0.self_attn.q_proj"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def driver(model):
    room = {"max_lora_rank": 4, "lora_target_modules": ["qkv_proj"], "max_host_loras": 2}
    with Driver(model, enable_lora=True, cpu_threads=1, **room) as driver:
        yield driver


@pytest.fixture
def adapter(model, tmp_path):
    return write_adapter(tmp_path / "adapter", model, targets=("q_proj",))


def pair(module, rank=4, inputs=64, outputs=64, value=1.0):
    a, b = np.ones((rank, inputs), np.float32), np.full((outputs, rank), value, np.float32)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def change(adapter, config=(), tensors=()):
    merged = load_file(adapter / WEIGHTS) | dict(tensors)
    save_file({name: t for name, t in merged.items() if t is not None}, adapter / WEIGHTS)
    (adapter / CONFIG).write_text(
        json.dumps(json.loads((adapter / CONFIG).read_text()) | dict(config))
    )


def answer(driver, folder):
    load_adapter(driver, "x", folder)
    (result,) = driver.run(with_adapter(request(0, 5, 2), "x"))
    driver.executor.target.adapters.unload("x")
    return result


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "use_dora": True,
        "peft_type": "IA3",
        "bias": "lora_only",
        "lora_bias": True,
        "modules_to_save": ["lm_head"],
        "init_lora_weights": "pissa_niter_4",
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [5],
        "target_parameters": ["experts.down_proj"],
        "trainable_token_indices": [0],
        "an_option_of_next_year": 1,
        "lora_alpha": "16",
        "rank_pattern": {"(": 4},
    }.items(),
)
def test_an_option_is_refused_by_name(driver, adapter, key, value):
    change(adapter, {key: value})
    with pytest.raises(ControlError, match=key):
        load_adapter(driver, "x", adapter)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {f"{Q}.lora_magnitude_vector": np.ones(64)}, "q_proj.lora_magnitude_vector"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj has only its lora_A"),
        ({}, {f"{Q}.lora_B.weight": np.ones((64, 4), np.int8)}, "not a matrix of floats"),
        ({}, pair("base_model.model.lm_head", outputs=512), "lm_head.lora_A.weight is for no"),
        ({}, pair(Q.replace(".0.", ".2.")), r"layers\.2\..* is for no linear"),
        ({}, pair(Q.replace("q_proj", "o_proj")), "o_proj among --lora-target-modules"),
        ({}, pair(Q, inputs=96), "made for another model"),
        ({}, pair(Q, value=np.nan), "NaN"),
        ({"lora_alpha": 1e40}, {}, "too large"),
        ({}, pair(Q, rank=2), "ranks 2 and 2, and adapter_config.json says 4"),
        ({"rank_pattern": {"0.self_attn.q_proj": 8}}, pair(Q, rank=8), "--max-lora-rank 8"),
    ],
)
def test_a_tensor_is_refused_by_name(driver, adapter, config, tensors, message):
    change(adapter, config, tensors)
    with pytest.raises(ControlError, match=message):
        load_adapter(driver, "x", adapter)


def test_what_changes_no_value_is_accepted(driver, adapter):
    expected = answer(driver, adapter)
    untrained = pair("base_model.model.vision_tower.layers.0.q_proj", value=0)
    change(adapter, {"use_dora": False, "bias": "none", "modules_to_save": None}, untrained)
    text = json.dumps(json.loads((adapter / CONFIG).read_text()), indent=2)
    (adapter / CONFIG).write_text(text, "utf-8-sig", newline="\r\n")

    assert answer(driver, adapter) == expected != driver.run(request(0, 5, 2))[0]


def test_cut_and_changed_files_are_refused(driver, adapter):
    load = LoadAdapter("x", str(adapter), adapter_digest(adapter))
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(ControlError, match="no longer those"):
        driver.executor.control(Prepare(load)).result()
    with pytest.raises(ControlError, match="cut off"):
        load_adapter(driver, "x", adapter)


def test_a_prepared_adapter_that_is_dropped_takes_no_room(driver, adapter):
    for name in "abc":
        driver.executor.control(Prepare(LoadAdapter(name, str(adapter), adapter_digest(adapter))))
        driver.executor.control(Conclude(commit=False)).result()
    pool = driver.executor.target.adapters
    for name in "de":
        load_adapter(driver, name, adapter)
    with pytest.raises(ControlError, match="--max-host-loras"):
        load_adapter(driver, "f", adapter)
    for name in "de":
        pool.unload(name)


def test_the_first_adapters_set_the_rank_and_the_modules(model, adapter, tmp_path):
    wide = write_adapter(tmp_path / "lr=0.1", model, rank=12, targets=("down_proj",))
    pinned = {
        "lora_name": "p",
        "lora_path": shutil.copytree(adapter, tmp_path / "p"),
        "pinned": True,
    }
    given = {"model_path": str(model), "lora_paths": [f"a={adapter}", wide, pinned]}

    settings, folders = find_first_adapters(settings_from(given))

    assert folders == [adapter, wide, tmp_path / "p"]
    assert settings.max_lora_rank == 12
    assert settings.lora_target_modules == ("down_proj", "k_proj", "q_proj", "v_proj")
    with pytest.raises(StartError, match=r"'b' cannot be loaded.*adapter_config\.json"):
        find_first_adapters(settings_from(given | {"lora_paths": {"b": model}}))


@pytest.mark.parametrize("weights", [WEIGHTS, "adapter_model.bin"])
def test_an_adapter_comes_from_the_hub_and_a_model_is_not_fetched_as_one(weights, tmp_path):
    with running_hub() as hub:
        hub.push("us/adapter", {CONFIG: '{"r": 4}', weights: "weights", "optimizer.pt": "large"})
        hub.push("us/model", {"config.json": "{}", "model.safetensors": "large"})
        folder = find_adapter("us/adapter", str(tmp_path))
        with pytest.raises(StartError, match=CONFIG):
            find_adapter("us/model", str(tmp_path))

    assert {path.name for path in folder.iterdir()} == {CONFIG, weights}
    assert "us/model/model.safetensors" not in hub.downloads


def test_the_plan_has_room_for_its_adapters(driver, adapter):
    plan, pool = driver.executor.plan, driver.executor.target.adapters
    load_adapter(driver, "x", adapter)
    held = sum(a.nbytes + b.nbytes for _, _, a, b, _ in pool._loaded["x"])
    pool.unload("x")

    assert (plan.adapters.loaded, plan.adapters.slots, plan.adapters.rank) == (2, 2, 4)
    assert 0 < 2 * held <= plan.memory_bytes["adapters"] - 4 * plan.most_rows * 3 * 16 < 6 * held
