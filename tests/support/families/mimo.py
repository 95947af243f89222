"""MiMo-7B, which transformers lacks: its oracle is the Qwen2 that it extends."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.families.small_model import ROPE, WRONG_BASE, Filled, SmallModel, save_pretrained


def save(model, folder):
    """Its prediction layer is a copy of the first layer, which reads the embedding alone."""
    save_pretrained(model, folder)
    tensors, hidden = load_file(folder / "model.safetensors"), model.config.hidden_size
    first = "model.layers.0."
    own = {name.removeprefix(first): t for name, t in tensors.items() if name.startswith(first)}
    own |= {f"{part}_layernorm.weight": torch.ones(hidden) for part in ("token", "hidden")}
    own["input_proj.weight"] = torch.cat([torch.zeros(hidden, hidden), torch.eye(hidden)], 1)
    own["final_layernorm.weight"] = tensors["model.norm.weight"]
    tensors |= {f"model.mtp_layers.0.{name}": t.bfloat16().clone() for name, t in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "model_type": "mimo", "use_mrope": False}
    config |= {"attention_bias": True, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, dtype):
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen2"}
    return Qwen2ForCausalLM.from_pretrained(folder, config=Qwen2Config(**config), dtype=dtype)


def unit_embeddings(model):
    """So that the prediction layer's norm leaves them as they are."""
    table = model.model.embed_tokens.weight
    table /= table.square().mean(-1, keepdim=True).sqrt()


FAMILIES = {
    "mimo": SmallModel(
        "qwen2",
        {"rope_parameters": ROPE},
        [WRONG_BASE, Filled("v_proj.bias")],
        unit_embeddings,
        save=save,
        load=load,
    ),
}
