"""Adapters that PEFT made and saved give the logprobs that PEFT gives."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoTokenizer

from ferrule import Engine
from ferrule.protocol.request import Logprobs, Request
from tests.support.adapters import load_adapter, with_adapter
from tests.support.driver import Driver
from tests.support.families import FAMILIES, each_family
from tests.support.families.small_model import from_pretrained
from tests.support.oracle import model_scores, random_tokens, real_text_tokens

TOLERANCE = 0.03  # of the mean error of a logprob
DENSE = ["granite", "phi3", "qwen3", "gemma3", "qwen3_5"]
PLAIN = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
PATTERNED = {
    "r": 5,
    "lora_alpha": 4,
    "use_rslora": True,
    "target_modules": r".*\.(k_proj|v_proj|qkv_proj|o_proj|up_proj|gate_up_proj)",
    "rank_pattern": {"o_proj": 18, r"layers\.1\..*up_proj": 3},
    "alpha_pattern": {"v_proj": 12, "qkv_proj": 12},
}


def train(base, folder, seed, size, config, **saving):
    """Saves a random adapter of the model, and gives the model with it."""
    torch.manual_seed(seed)
    model = get_peft_model(base, LoraConfig(**config)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, size)
    model.save_pretrained(folder, **saving)
    return model


def scores(driver, tokens, *adapters):
    """For each adapter, from one batch."""
    request = Request(tokens, 0, logprobs=Logprobs(prompt_start=1))
    answers = driver.run(*(with_adapter(request, adapter) for adapter in adapters))
    return [np.array([score.logprob for score in answer.prompt_scores]) for answer in answers]


def check(model, tmp_path, tokens, size, executors, load=from_pretrained):
    base = load(model, torch.float32)
    expected = {"": model_scores(base, tokens)[0]}
    for seed, (name, config) in enumerate({"plain": PLAIN, "patterned": PATTERNED}.items()):
        saving = {"safe_serialization": name == "plain"}
        adapted = train(base, tmp_path / name, seed, size, config, **saving)
        expected[name], base = model_scores(adapted, tokens)[0], adapted.unload()
    for options in executors:
        with Driver(model, enable_lora=True, max_lora_rank=18, cpu_threads=1, **options) as driver:
            for name in ("plain", "patterned"):
                load_adapter(driver, name, tmp_path / name)
            found = dict(zip(expected, scores(driver, tokens, *expected), strict=True))
        errors = {(a, b): np.abs(found[a] - expected[b]).mean() for a in found for b in expected}
        print(options, {pair: round(float(error), 4) for pair, error in errors.items()})
        for (ours, theirs), error in errors.items():
            # A missing or a swapped adapter would be far outside the tolerance.
            assert error < TOLERANCE if ours == theirs else error > 3 * TOLERANCE, errors


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
@pytest.mark.parametrize("family", each_family("granite", "phi3", among=DENSE))
def test_adapters_agree_with_peft(family, saved, tmp_path):
    executors = [{"executor": "native"}, {"executor": "torch", "dtype": "float32"}]
    check(saved(family), tmp_path, random_tokens(100), 0.1, executors, FAMILIES[family].load)


@pytest.mark.full
def test_adapters_of_a_real_model_agree_with_peft(smollm, tmp_path):
    executors = [{"executor": "native"}, {"executor": "torch", "dtype": "float32"}]
    check(smollm, tmp_path, real_text_tokens(smollm, 200), 0.02, executors)


@pytest.mark.full
def test_an_adapter_of_an_encoder_agrees_with_peft(tmp_path):
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "Adapters change what a text is near."
    inputs = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    config = PLAIN | {"target_modules": r"encoder\..*\.(query|value|dense)"}
    with torch.no_grad():
        states = train(AutoModel.from_pretrained(name), tmp_path, 0, 0.05, config)(**inputs)[0]
    expected = torch.nn.functional.normalize(states[0].mean(0), dim=0).numpy()

    with Engine(name, device="cpu", cpu_threads=1, lora_paths={"a": tmp_path}) as engine:
        adapted, base = (engine.encode(text, lora_path=path)["embedding"] for path in ("a", None))

    assert expected @ adapted > 0.9999 > 0.95 > expected @ base
