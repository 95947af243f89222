"""A real mixture of experts against transformers."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import ferrule
from tests.support.driver import Driver
from tests.support.oracle import real_text_tokens, reference_scores

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def test_granite_agrees_with_transformers_on_real_text(granite):
    tokens = real_text_tokens(granite, 600)
    expected, expected_top = reference_scores(granite, tokens)

    with Driver(granite) as driver:
        logprobs, top = driver.score(tokens)

    agreement, error = (top == expected_top).mean(), np.abs(logprobs - expected).mean()
    print(f"The top token agrees at {agreement:.1%}; the mean logprob error is {error:.4f}.")
    assert agreement >= 0.95
    assert error < 0.05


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
