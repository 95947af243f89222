"""PEFT's adapters on models that pool and on models that see, whose modules have other names."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

from ferrule.protocol.request import Request
from tests.support.adapters import load_adapter, with_adapter
from tests.support.driver import Driver
from tests.support.families import each_family
from tests.support.families.multimodal import load_whole
from tests.support.pooling import POOLERS, random_prompts, write_pooler
from tests.support.towers import TOWERS, asking, oracle_scores, text, write_tower

OPTIONS = {"enable_lora": True, "max_lora_rank": 4, "cpu_threads": 1, "dtype": "float32"}
POOLER_LINEARS = r".*layers?\.\d+\..*(query|value|dense|Wqkv|Wi|Wo|_proj)"
TEXT_LINEARS = r".*(language|text)_model\.layers\..*\.(q|v|o|up|down)_proj"


def adapted(model, folder, modules):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=modules, init_lora_weights=False)
    (model := get_peft_model(model, config).eval()).save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", each_family("qwen3", "modernbert", among=POOLERS))
def test_an_adapter_of_a_model_that_pools_agrees_with_peft(name, tmp_path):
    (ids,), pooling = random_prompts(40), POOLERS[name][2]
    plain = write_pooler(tmp_path, name)(ids)
    kind = AutoModelForSequenceClassification if type(pooling) is int else AutoModel
    model = adapted(kind.from_pretrained(tmp_path), tmp_path / "adapter", POOLER_LINEARS)
    with torch.no_grad():
        rows = model(torch.tensor([ids]))[0][0].numpy()
    if rows.ndim == 2:
        rows = {"mean": rows.mean(0), "max": rows.max(0), "cls": rows[0]}.get(pooling, rows[-1])

    with Driver(tmp_path, **OPTIONS) as driver:
        load_adapter(driver, "a", tmp_path / "adapter")
        answers = [driver.run(with_adapter(Request(ids, 0), each))[0] for each in ("", "a")]

    base, got = (np.frombuffer(answer.pooled, np.float32) for answer in answers)
    np.testing.assert_allclose([base, got], [plain, rows], rtol=0, atol=0.03)
    assert np.abs(rows - plain).max() > 0.1


@pytest.mark.parametrize("name", each_family("smolvlm", among=TOWERS))
def test_an_adapter_with_pictures_agrees_with_peft(name, tmp_path):
    request = asking(name, text(5), 0, text(20, 1), scored=True, new_tokens=0)
    base = load_whole(write_tower(tmp_path, name), torch.float32)
    plain = oracle_scores(name, base, request)
    expected = oracle_scores(name, adapted(base, tmp_path / "adapter", TEXT_LINEARS), request)

    with Driver(tmp_path, executor="torch", **OPTIONS) as driver:
        load_adapter(driver, "a", tmp_path / "adapter")
        answers = driver.run(request, with_adapter(request, "a"))

    got = [[score.logprob for score in answer.prompt_scores] for answer in answers]
    np.testing.assert_allclose(got, [plain, expected], atol=5e-3)
    assert np.abs(expected - plain).mean() > 0.05
