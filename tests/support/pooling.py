"""Small random checkpoints that embed or classify, and what transformers gives for them."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.support.oracle import SMALL, randomize

ENCODER = {k: v for k, v in SMALL.items() if k != "num_key_value_heads"} | {"pad_token_id": 0}
MODERN = ENCODER | {"num_hidden_layers": 3, "local_attention": 16, "cls_token_id": 1}
MODERN |= {"sep_token_id": 2, "global_attn_every_n_layers": 2}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
# The model type, its config, and how it pools. A number is that of a classifier's labels.
POOLERS = {
    "bert": ("bert", ENCODER, "mean"),
    "bert classifier": ("bert", ENCODER, 3),
    "xlm-roberta": ("xlm-roberta", ENCODER | {"pad_token_id": 1, "type_vocab_size": 1}, "cls"),
    "roberta classifier": ("roberta", ENCODER | {"pad_token_id": 1, "type_vocab_size": 1}, 1),
    "modernbert": ("modernbert", MODERN, "max"),
    "modernbert classifier": ("modernbert", MODERN | BIASES | {"classifier_pooling": "mean"}, 2),
    "qwen3": ("qwen3", SMALL | {"head_dim": 16}, "lasttoken"),
    "qwen2 mean": ("qwen2", SMALL, "mean"),
    "llama reward": ("llama", SMALL, 1),
}


def write_stages(folder, *stages):
    """sentence-transformers' list, of (type, config) after the Transformer."""
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, (kind, config) in enumerate(stages, 1):
        modules.append({"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"})
        if config is not None:
            (folder / f"{number}_{kind}").mkdir(exist_ok=True)
            (folder / f"{number}_{kind}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def write_pooler(folder, name, **changes):
    """Gives the function from token ids, and the first of type 1, to what it should pool to."""
    model_type, config, pooling = POOLERS[name]
    config, classifies = AutoConfig.for_model(model_type, **config | changes), type(pooling) is int
    config.num_labels = pooling if classifies else 2
    torch.manual_seed(0)
    kind = AutoModelForSequenceClassification if classifies else AutoModel
    model = randomize(kind.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    if not classifies:
        write_stages(folder, ("Pooling", {"pooling_mode": pooling}))

    @torch.no_grad()
    def expected(ids, second_segment=0):
        types = (torch.arange(len(ids))[None] >= second_segment).long()
        output = model(torch.tensor([ids]), **{"token_type_ids": types} if second_segment else {})
        if classifies:
            return output.logits[0].numpy()
        rows = output.last_hidden_state[0].numpy()
        return {"mean": rows.mean(0), "max": rows.max(0), "cls": rows[0]}.get(pooling, rows[-1])

    return expected


def random_prompts(*lengths):
    """With no pad token."""
    rng = np.random.default_rng(0)
    return [rng.integers(3, SMALL["vocab_size"], length).tolist() for length in lengths]
