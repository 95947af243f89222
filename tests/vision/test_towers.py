"""Each vision tower, with its text model, against transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from ferrule.protocol.request import Logprobs, PromptImage, Request
from tests.support.driver import Driver
from tests.support.families import each_family
from tests.support.families.multimodal import load_whole
from tests.support.towers import TOWERS, asking, load_oracles, oracle_scores, text


def two_pictures(name):
    return asking(name, text(5), 0, text(9, 1), 1, text(20, 2), scored=True)


def scores_of(folder, request, **options):
    with Driver(folder, cpu_threads=1, **options) as driver:
        (answer,) = driver.run(request)
    return np.array([s.logprob for s in answer.prompt_scores + answer.scores]), answer.tokens


@pytest.mark.parametrize("name", each_family("smolvlm", "qwen3_vl", "gemma4", among=TOWERS))
def test_a_tower_agrees_with_transformers_and_each_of_its_features_matters(name, tower):
    request, (exact, rounded) = two_pictures(name), load_oracles(tower(name))
    native, output = scores_of(tower(name), request)
    expected = oracle_scores(name, exact, request, output)
    # The error that transformers itself makes in bf16.
    unit = np.abs(oracle_scores(name, rounded, request, output) - expected).mean()
    on_torch, tokens = scores_of(tower(name), request, executor="torch", dtype="float32")

    assert np.abs(native - expected).mean() < unit
    np.testing.assert_allclose(on_torch, oracle_scores(name, exact, request, tokens), atol=2e-3)
    for fault in TOWERS[name].faults:
        faulty = oracle_scores(name, exact, request, output, fault)
        assert np.abs(native - faulty).mean() > 2 * unit, fault


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_tritons_kernels_and_graphs_run_a_tower(name, tower):
    request = asking(name, text(3), 1, text(4), scored=True, new_tokens=3)
    options = {"attention_backend": "triton", "cuda_graph_max_bs": 1, "max_running_requests": 2}
    scores, output = scores_of(tower(name), request, executor="torch", dtype="float16", **options)

    expected = oracle_scores(name, load_whole(tower(name), torch.float32), request, output)
    np.testing.assert_allclose(scores, expected, atol=0.03)


@pytest.mark.parametrize("name", each_family("qwen3_vl", among=TOWERS))
def test_text_has_the_same_bits_with_and_without_the_tower(name, tower, executor):
    request = asking(name, text(60), scored=True)
    options = {"executor": executor, "dtype": "float32" if executor == "torch" else "auto"}

    alone, _ = scores_of(tower(name), request, language_model_only=True, **options)
    assert (scores_of(tower(name), request, enable_multimodal=True, **options)[0] == alone).all()


@pytest.mark.full
def test_smolvlm_agrees_with_transformers_on_real_weights():
    """One tile and the whole picture, as transformers' own processor prepares them."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    pictures = [Image.new("RGB", (512, 512), colour) for colour in ("white", "skyblue")]
    ImageDraw.Draw(pictures[0]).ellipse((100, 100, 400, 400), fill="red")
    ImageDraw.Draw(pictures[1]).text((60, 200), "STOP 42", fill="black", font_size=96)
    content = [{"type": "image"}] * 2 + [{"type": "text", "text": "Describe both images."}]
    chat = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=pictures, return_tensors="pt")
    ids, model = inputs["input_ids"][0].tolist(), load_whole(folder, torch.float32)
    starts = np.flatnonzero(np.array(ids) == model.config.image_token_id)[::64].tolist()
    pixels = (inputs["pixel_values"][0].permute(0, 2, 3, 1) * 127.5 + 127.5).round().byte().numpy()
    images = tuple(
        PromptImage(bytes([n]), start, 64, 512, 512, pixels[n].tobytes())
        for n, start in enumerate(starts)
    )

    request = Request(ids, 48, logprobs=Logprobs(prompt_start=1), images=images)
    scores, output = scores_of(folder, request, max_total_tokens=1024, enable_multimodal=True)

    whole = torch.tensor([ids + output])
    with torch.no_grad():
        logits = model(whole, pixel_values=inputs["pixel_values"]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0].numpy()
    errors, answer = np.abs(scores - expected), processor.decode(output)
    print(f"Mean errors: {errors.mean():.4f}; of the answer {errors[-48:].mean():.4f}. {answer!r}")
    assert max(errors.mean(), errors[-48:].mean()) < 0.04
