"""Small random checkpoints with a vision tower, and prompts with pictures for them."""

import hashlib
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from ferrule.protocol.request import Logprobs, PromptImage, Request
from tests.support.families import gemma4, hybrids
from tests.support.families.gemma import GEMMA
from tests.support.families.multimodal import QWEN, build_whole, load_whole, save_transposed
from tests.support.families.small_model import ROPE, Filled, save_pretrained

IMAGE = 300  # the token; random text stays below it
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
SCALING = {"image_mean": MEAN, "image_std": STD, "do_normalize": True, "do_rescale": True}
TOWER = {"hidden_size": 48, "intermediate_size": 40, "patch_size": 2}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 20}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 96}
QWEN_TOWER |= {"num_position_embeddings": 25}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "position_embedding_size": 256}
QWEN_PROCESSOR = SCALING | {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 2,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 16, "longest_edge": 16 * 64},
}


def tiles(pictures):
    scaled = (np.stack(pictures) / 255 - MEAN) / STD
    return torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2)


def smolvlm_inputs(pictures, is_image):
    return {"pixel_values": tiles(pictures)[None]}


def gemma3_inputs(pictures, is_image):
    return {"pixel_values": tiles(pictures), "token_type_ids": is_image}


def qwen_inputs(pictures, is_image):
    processor = Qwen2VLImageProcessorPil(patch_size=2, do_resize=False, **SCALING)
    return {**processor(pictures, return_tensors="pt"), "mm_token_type_ids": is_image}


def gemma4_inputs(pictures, is_image):
    processor = Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
    inputs = processor(pictures, do_resize=False, return_tensors="pt")
    del inputs["num_soft_tokens_per_image"]
    return {**inputs, "mm_token_type_ids": is_image}


def as_text(model, inputs):
    """A fault: pictures' tokens are causal, and have plain positions."""
    (key,) = (key for key in inputs if key.endswith("token_type_ids"))
    inputs[key] = torch.zeros_like(inputs[key])


def no_tower_rope(model, inputs):
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and "language_model" not in name:
            buffer.zero_()


def tweak_gemma4(model):
    gemma4.tweak(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(1 if name.endswith("_max") else -1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 2).mul_(8 if name.endswith("bias") else 1)


@dataclass(frozen=True)
class SmallTower:
    model_type: str
    outer: dict  # the config's keys beside text_config
    text: dict
    processor: dict  # preprocessor_config.json
    inputs: Callable  # (pictures, is_image) -> the oracle's keywords
    token_pixels: int
    grids: list  # the rows and columns of tokens of two pictures
    # Each changes the oracle: a `Filled`, or a function of its model and its keywords.
    faults: list = field(default_factory=list)
    tweak: Callable = lambda model: None
    save: Callable = save_pretrained


def qwen(model_type, tower, text, faults, **more):
    outer = {"vision_config": QWEN_TOWER | tower, "image_token_id": IMAGE}
    usual = [as_text, no_tower_rope, Filled("pos_embed"), Filled("merger.norm.bias")]
    how = QWEN_PROCESSOR, qwen_inputs, 4, [(3, 7), (6, 2)], usual + faults
    return SmallTower(model_type, outer, text, *how, **more)


def gemma_4(tower, text, faults):
    outer = {"vision_config": GEMMA4_TOWER | tower, "audio_config": None, "image_token_id": IMAGE}
    processor = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
    processor |= {"max_soft_tokens": 70, "pooling_kernel_size": 3, "do_normalize": False}
    usual = [no_tower_rope, Filled("position_embedding_table")]
    how = processor, gemma4_inputs, 6, [(3, 7), (6, 2)], usual + faults, tweak_gemma4
    return SmallTower("gemma4", outer, text | {"pad_token_id": 7}, *how)


DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
DEEP_FAULTS = [Filled(f"deepstack_merger_list.{level}.linear_fc2") for level in (0, 1)]
QWEN_VL = QWEN | {"num_hidden_layers": 3}
PARTIAL_MROPE = ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
TOWERS = {
    "smolvlm": SmallTower(
        "idefics3",
        {"vision_config": SIGLIP, "scale_factor": 2, "image_token_id": IMAGE},
        {},
        SCALING
        | {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 40}}
        | {"max_image_size": {"longest_edge": 20}, "image_seq_len": 25},
        smolvlm_inputs,
        4,
        [(5, 5)] * 2,
        [Filled("position_embedding"), Filled("post_layernorm.bias"), Filled("fc1.bias")],
    ),
    "gemma3": SmallTower(
        "gemma3",
        {"vision_config": SIGLIP | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 25, "image_token_index": IMAGE}
        | {"boi_token_index": IMAGE + 1, "eoi_token_index": IMAGE + 2},
        GEMMA | {"tie_word_embeddings": True},
        SCALING
        | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 20, "width": 20}}
        | {"image_seq_length": 25},
        gemma3_inputs,
        4,
        [(5, 5)] * 2,
        [as_text, Filled("position_embedding"), Filled("mm_soft_emb_norm")],
    ),
    "qwen3_vl": qwen("qwen3_vl", DEEPSTACK, QWEN_VL, DEEP_FAULTS),
    "qwen3_vl_moe": qwen(
        "qwen3_vl_moe",
        DEEPSTACK,
        QWEN_VL | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 40},
        DEEP_FAULTS,
        save=save_transposed,
    ),
    "qwen3_5": qwen(
        "qwen3_5",
        {},
        hybrids.QWEN | {"head_dim": 24, "rope_parameters": PARTIAL_MROPE},
        [],
        tweak=hybrids.lasting,
    ),
    "gemma4": gemma_4(
        {"standardize": True},
        gemma4.LARGE | {"use_bidirectional_attention": "vision"},
        [as_text, Filled("std_bias"), Filled("std_scale", 1)],
    ),
    "gemma4_small": gemma_4(
        {"use_clipped_linears": True},
        gemma4.FAMILIES["gemma4_small"].config,
        [Filled("input_max", 99), Filled("output_min", -99)],
    ),
}


def write_tower(folder, name, **text):
    small = TOWERS[name]
    model = build_whole(deepcopy(small.outer), small.model_type, **deepcopy(small.text | text))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 3:  # A convolution sums over all axes but the first.
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif "pos" in key and "embed" in key:
                weight.normal_()
        small.tweak(model)
    small.save(model, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(small.processor))
    return folder


def picture(name, start, seed, grid=None):
    rows, columns = grid or TOWERS[name].grids[seed % 2]
    height, width = (TOWERS[name].token_pixels * count for count in (rows, columns))
    pixels = np.random.default_rng(seed).bytes(3 * height * width)
    digest = hashlib.sha256(b"%d " % height + pixels).digest()
    return PromptImage(digest, start, rows * columns, height, width, pixels)


def asking(name, *pieces, new_tokens=6, scored=False, grid=None, **fields):
    """A request. A list is text, and a number is the seed of a picture."""
    prompt, images = [], []
    for piece in pieces:
        if isinstance(piece, int):
            images.append(picture(name, len(prompt), piece, grid))
            piece = [IMAGE] * images[-1].length
        prompt += piece
    logprobs = Logprobs(prompt_start=1 if scored else None)
    return Request(prompt, new_tokens, logprobs=logprobs, images=tuple(images), **fields)


def text(count, seed=0):
    return np.random.default_rng(seed).integers(IMAGE, size=count).tolist()


def oracle_scores(name, model, request, output=(), fault=None):
    """The logprob of each token but the first, by transformers."""
    ids = torch.tensor([[*request.prompt, *output]])
    is_image = torch.zeros_like(ids)
    for image in request.images:
        is_image[0, image.start : image.end] = 1
    pictures = [
        np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3).copy()
        for image in request.images
    ]
    inputs = TOWERS[name].inputs(pictures, is_image)
    with torch.no_grad():
        if isinstance(fault, Filled):
            model = deepcopy(model)
            tensors = [tensor for key, tensor in model.state_dict().items() if fault.part in key]
            assert tensors
            for tensor in tensors:
                tensor.fill_(fault.value)
        elif fault:
            fault(model := deepcopy(model), inputs)
        logprobs = model(ids, **inputs).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].numpy()


def load_oracles(folder):
    return load_whole(folder, torch.float32), load_whole(folder, torch.bfloat16)
