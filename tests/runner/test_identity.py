"""A model's identity: the same for the same bytes, and another for any other model."""

import json
import random
import shutil

import ml_dtypes  # noqa: F401 (NumPy then knows bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule.config.options import settings_from
from ferrule.runner.model import Model
from ferrule.utils.errors import StartError
from ferrule.worker.load import load_executor
from tests.support.checkpoints import write_llama
from tests.support.random_drafts import write_draft


def settings_of(folder, **options):
    return settings_from({"model_path": str(folder), "executor": "native", **options})


def model(folder, **options):
    return Model(settings_of(folder, **options), folder, (0, 1))


def of_kv(folder, **options):
    """What a prefill server and a decode server compare."""
    plan = model(folder, disaggregation_mode="decode", **options).plan(2**32, None)
    return plan.transfers.identity


def flip(path, place):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))


def test_two_qwens_that_differ_in_q_and_v_exchange_no_kv(tmp_path):
    qwen = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "num_hidden_layers": 28}
    qwen["tie_word_embeddings"] = False  # The tensors then have the names of Qwen2.5-7B's.
    base, merged = (write_llama(tmp_path / name, **qwen) for name in ("base", "merged"))
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    for name, values in list(tensors.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors[name.replace("weight", "bias")] = np.zeros(len(values), values.dtype)
    save_file(tensors, base / "model.safetensors")
    adapted = {k: -v for k, v in tensors.items() if k.endswith(("q_proj.weight", "v_proj.weight"))}
    save_file(tensors | adapted, merged / "model.safetensors")

    assert of_kv(base)["the checkpoint"] != of_kv(merged)["the checkpoint"]


@pytest.mark.parametrize("seed", range(12))
def test_any_byte_of_the_weights_changes_it(tmp_path, seed):
    path = write_llama(tmp_path) / "model.safetensors"
    data, before = path.read_bytes(), model(tmp_path).identity()
    place = random.Random(seed).randrange(8 + int.from_bytes(data[:8], "little"), len(data))

    flip(path, place)
    assert model(tmp_path).identity() != before
    flip(path, place)
    assert model(tmp_path).identity() == before


@pytest.mark.parametrize("seed", range(12))
def test_any_key_of_the_config_changes_it(tmp_path, seed):
    rng = random.Random(seed)
    keys = {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.02, "rms_norm_eps": 1e-5}
    keys |= {"rope_theta": 1e4, "max_position_embeddings": 8192}
    before = model(write_llama(tmp_path, **keys)).identity()
    key = sorted(keys)[seed % len(keys)]
    change = {key: keys[key] * rng.randrange(2, 9)}

    assert model(tmp_path, json_model_override_args=json.dumps(change)).identity() != before
    assert model(write_llama(tmp_path, **keys | change)).identity() != before


def test_a_quantization_file_beside_the_config_changes_it(tmp_path):
    folder = write_llama(tmp_path, hidden_size=128, intermediate_size=256)
    found = []
    for group in (32, 64):
        (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": group}))
        found.append(model(folder, load_format="dummy").identity()["the config"])
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"quantization": "int8"}, {"kv_cache_dtype": "fp8_e4m3"}]
)
def test_the_numerics_change_it(tmp_path, options):
    folder = write_llama(tmp_path)
    assert model(folder, **options).identity() != model(folder).identity()
    assert of_kv(folder, **options) != of_kv(folder)


def test_a_copy_has_the_same_whatever_its_config_looks_like(tmp_path):
    folder = write_llama(tmp_path / "here")
    copy = shutil.copytree(folder, tmp_path / "there")
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(dict(reversed(config.items())), indent=2))

    assert model(copy).identity() == model(folder).identity()


def test_a_draft_is_part_of_it_but_not_of_the_kv(tmp_path):
    folder = write_llama(tmp_path / "target")
    draft = write_draft(tmp_path / "draft", folder, "EAGLE")
    options = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(draft)}
    before, kv = model(folder, **options).identity(), of_kv(folder, **options)

    flip(path := draft / "model.safetensors", path.stat().st_size - 2)

    after = model(folder, **options).identity()
    assert [name for name in before if before[name] != after[name]] == ["the draft"]
    assert of_kv(folder, **options) == kv


def test_weights_that_change_during_a_start_are_refused(tmp_path):
    opened = model(write_llama(tmp_path), max_total_tokens=512)
    write_llama(tmp_path, seed=1)
    with pytest.raises(StartError, match=r"model\.safetensors changed while it was read"):
        opened.start(opened.plan(2**32, None), np.zeros(1, np.uint64))


def test_hashing_feeds_the_watchdog_and_a_known_model_is_judged_before_it_loads(tmp_path):
    folder, heartbeat = write_llama(tmp_path), np.zeros(1, np.uint64)
    Model(settings_of(folder), folder, (0, 1), heartbeat=heartbeat).identity()
    assert heartbeat[0] > 0

    def refuse(_):
        raise StartError("not this one")

    heartbeat[0] = 0
    with pytest.raises(StartError, match="not this one"):
        load_executor(settings_of(folder), folder, None, heartbeat, on_identity=refuse)
    assert heartbeat[0] == 0
