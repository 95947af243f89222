"""Real checkpoints against transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from tests.support.driver import Driver
from tests.support.oracle import model_scores, real_text_tokens, reference_scores

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def test_granite_agrees_with_transformers_on_real_text(granite):
    tokens = real_text_tokens(granite, 600)
    assert_agrees(granite, tokens, *reference_scores(granite, tokens))


def test_granite_4_agrees_with_transformers_on_real_text():
    name = "ibm-granite/granite-4.0-350m"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    tokens = real_text_tokens(folder, 400)
    assert_agrees(folder, tokens, *reference_scores(folder, tokens))


def test_smollm3_agrees_with_transformers_on_real_text():
    """The oracle widens one layer at a time to float32, since all of them would take 12 GB."""
    name = "HuggingFaceTB/SmolLM3-3B"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    tokens = real_text_tokens(folder, 128)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)

    assert_agrees(folder, tokens, *model_scores(model, tokens), bound=0.02)


def assert_agrees(folder, tokens, expected, expected_top, bound=0.05):
    with Driver(folder, max_total_tokens=1024) as driver:
        logprobs, top = driver.score(tokens)

    agreement, error = (top == expected_top).mean(), np.abs(logprobs - expected).mean()
    print(f"The top token agrees at {agreement:.1%}; the mean logprob error is {error:.4f}.")
    assert agreement >= 0.95
    assert error < bound


def test_granite_chats(granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    prompt = AutoTokenizer.from_pretrained(granite).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )

    with ferrule.Engine(model_path=str(granite)) as engine:
        reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": 40})

    print(reply["text"])
    assert "Paris" in reply["text"]
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"
