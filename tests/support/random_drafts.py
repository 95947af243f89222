"""Drafts with random weights for any target, in the published layouts."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ferrule.models import build_program, drafts
from ferrule.program.parameters import ExpertWeights, HeadWeights, Vector
from ferrule.weights.config import read_config


def write_draft(folder, target, algorithm):
    """STANDALONE needs none: the target can draft for itself."""
    config = read_config(target)
    program = build_program(config)
    if algorithm == "NEXTN":
        config |= dict.fromkeys(drafts.mtp_layer(config).count_keys, 1)
        config["architectures"] = [config["architectures"][0] + "NextN"]
        pair = drafts.nextn(program, config)
    else:
        config = {key: config[key] for key in ("hidden_size", "vocab_size")}
        config |= {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
        config |= {"num_attention_heads": 4, "intermediate_size": 128}
        config |= {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}
        eagle3 = algorithm == "EAGLE3"
        pair = (
            drafts.eagle3(program, config, False)
            if eagle3
            else drafts.eagle(program, config, False)
        )
    own = [w for w in pair.draft.weights if not getattr(w, "borrowed", False)]
    own += [w for w in pair.target.weights if getattr(w, "borrowed", False)]
    rng, tensors = np.random.default_rng(0), {}
    for weight in own:
        for name, shape in _shapes(weight):
            noise = rng.standard_normal(shape) / shape[-1] ** 0.5
            tensors[name] = (noise + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _shapes(weight):
    if isinstance(weight, Vector):
        return [(weight.name, (weight.size,))]
    if isinstance(weight, ExpertWeights):
        return [shape for number in weight.held for shape in _shapes(weight.expert(number))]
    weight = weight.weight if isinstance(weight, HeadWeights) else weight
    return [(f"{part.module}.weight", (part.module_rows, weight.columns)) for part in weight.parts]
