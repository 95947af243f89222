"""DeciLM, which transformers lacks: its oracle is a Llama that is padded to compute the same."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.families.small_model import ROPE, WRONG_BASE, Filled, SmallModel, save_pretrained

HEADS, HEAD_DIM, WIDEST = 6, 16, 512
# By layer: query heads to a KV head, ffn_mult, and the width that this rounds up to; 0 for none.
LAYERS = [(3, 5.25, 512), (0, 1.0, 256), (1, 0, 0), (6, 4.0, 256), (0, 4.1, 512)]
BLOCKS = [
    {
        "attention": {"n_heads_in_group": group or None, "no_op": not group, "sparsify": None},
        "ffn": {"ffn_mult": mult or None, "no_op": not mult, "replace_with_linear": False},
    }
    for group, mult, _ in LAYERS
]


def save(model, folder):
    """Keeps the front of each matrix of a wide Llama, and drops the blocks that a layer lacks."""
    save_pretrained(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for index, (group, _, width) in enumerate(LAYERS):
        for name in [name for name in tensors if name.startswith(f"model.layers.{index}.")]:
            tensor = tensors.pop(name)
            if not (group if "self_attn" in name or "input_layernorm" in name else width):
                continue
            if "k_proj" in name or "v_proj" in name:
                tensor = tensor[: HEADS // group * HEAD_DIM]
            elif ".mlp." in name:
                tensor = tensor.narrow(int("down_proj" in name), 0, width)
            tensors[name] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["DeciLMForCausalLM"], "model_type": "nemotron-nas"}
    config |= {"block_configs": BLOCKS, "num_key_value_heads": None, "intermediate_size": None}
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, dtype):
    """Each query head gets a copy of its KV head, and all that is absent is zero."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "llama", "intermediate_size": WIDEST, "block_configs": None}
    model = LlamaForCausalLM(LlamaConfig(**config)).eval()
    stored = load_file(folder / "model.safetensors")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.zero_()
            if (tensor := stored.get(name)) is not None:
                if "k_proj" in name or "v_proj" in name:
                    heads = tensor.unflatten(0, (-1, HEAD_DIM))
                    tensor = heads.repeat_interleave(HEADS // len(heads), 0).flatten(0, 1)
                weight[tuple(map(slice, tensor.shape))] = tensor
            weight.data = weight.data.to(dtype)
    return model


FAMILIES = {
    "decilm": SmallModel(
        "llama",
        {"num_hidden_layers": len(LAYERS), "num_key_value_heads": HEADS}
        | {"intermediate_size": WIDEST, "rope_parameters": ROPE},
        [WRONG_BASE, Filled("layers.1.mlp"), Filled("layers.2.self_attn")],
        save=save,
        load=load,
    ),
}
