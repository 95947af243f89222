"""SmolLM3, which is Llama with no RoPE in every fourth layer."""

from ferrule.models.config import Config, Family
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.weights.unapplied import any_value


def smollm3(b: Builder, c: Config) -> None:
    rope = read_rope(c, rope_keys(c, 2e6), c.head_dim)
    rotates = rope_layers(c)
    if not c.flag("use_sliding_window"):
        c.raw.pop("sliding_window", None)
    windows = c.windows(lambda index: not rotates[index])
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for index, layer in enumerate(b.each("model.layers", c.layers)):
        h, block = layer.norm("input_layernorm", x), layer.at("self_attn")
        x += attention(block, c, h, rope if rotates[index] else None, windows[index])
        x += gated_mlp(layer.at("mlp"), c, layer.norm("post_attention_layernorm", x))
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def rope_layers(c: Config) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer that has RoPE."""
    interval = c.size("no_rope_layer_interval", 4)
    if not (listed := c.items("no_rope_layers")):
        return [(index + 1) % interval != 0 for index in range(c.layers)]
    if len(listed) < c.layers or any(value not in (0, 1) for value in listed):
        c.refuse("no_rope_layers", f"{c.layers} times 0 or 1")
    return list(map(bool, listed))


SMOLLM3 = Family(
    smollm3,
    {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True},
    inert=any_value("max_window_layers"),  # its configs have the key, and transformers reads none
)
