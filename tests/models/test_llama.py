"""Llama against transformers."""

import json

import numpy as np
import pytest
import torch

from tests.support.driver import Driver
from tests.support.oracle import Oracle, random_model, real_text_tokens, reference_scores

ORIGINAL = {"rope_theta": 500.0, "original_max_position_embeddings": 128, "factor": 4.0}
ROPES = {
    "linear": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"rope_type": "yarn"} | ORIGINAL,
    "yarn tuned": {"rope_type": "yarn", "beta_fast": 8.0, "attention_factor": 0.9} | ORIGINAL,
    "dynamic": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0},
}


@pytest.mark.parametrize("executor", ["native", pytest.param("torch", marks=pytest.mark.full)])
def test_smollm_agrees_with_transformers_on_real_text(smollm, executor):
    tokens = real_text_tokens(smollm, 2100)
    expected, expected_top = reference_scores(smollm, tokens)

    with Driver(smollm, executor=executor) as driver:
        logprobs, top = driver.score(tokens)

    assert np.abs(logprobs - expected).mean() < 0.03
    assert (top == expected_top).mean() >= 0.97


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_each_way_to_store_a_checkpoint(tmp_path, stored, tied, shard_size, executor):
    model = random_model("llama", tie_word_embeddings=tied).to(stored)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)

    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == "100KB")
    assert Oracle(tmp_path).error(tmp_path, executor=executor) < 1


def test_float32_weights_are_kept_when_asked(tmp_path, executor):
    random_model("llama", precision=torch.float32).save_pretrained(tmp_path)
    oracle = Oracle(tmp_path)

    assert oracle.error(tmp_path, executor=executor, dtype="float32") < 0.7 * oracle.error(
        tmp_path, executor=executor
    )


def test_biases_and_a_head_size_of_its_own(tmp_path, executor):
    model = random_model("llama", attention_bias=True, mlp_bias=True, head_dim=26)
    model.save_pretrained(tmp_path)

    assert Oracle(tmp_path).error(tmp_path, executor=executor) < 1


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling_in_both_spellings(tmp_path, rope, executor):
    random_model("llama", rope_parameters=dict(ROPES[rope])).save_pretrained(tmp_path)
    oracle = Oracle(tmp_path)
    assert oracle.error(tmp_path, executor=executor) < 1

    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    assert oracle.error(tmp_path, executor=executor) < 1

    unscaled = oracle.error(
        tmp_path, executor=executor, json_model_override_args='{"rope_scaling": null}'
    )
    assert rope == "dynamic" or unscaled > 10
