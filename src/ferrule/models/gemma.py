"""Gemma 3's text model: a norm on each side of each block, and local layers between global ones."""

from ferrule.models.config import Config, Family
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.program.rules import Rope
from ferrule.weights.unapplied import any_value


def gemma3(b: Builder, c: Config) -> None:
    b.norm_offset = 1.0
    local_rope, global_rope = _ropes(c)
    period = c.size("sliding_window_pattern", 6)
    windows = c.windows(lambda index: (index + 1) % period != 0)
    scale = c.positive("query_pre_attn_scalar") ** -0.5
    x = b.embed("model.embed_tokens", c.vocab, c.hidden, c.hidden**0.5)
    b.load_image(x)
    for layer, window in zip(b.each("model.layers", c.layers), windows, strict=True):
        h, rope = layer.norm("input_layernorm", x), local_rope if window else global_rope
        block, both_ways = layer.at("self_attn"), b.takes_images
        h = attention(block, c, h, rope, window, scale, qk_norm=True, bidirectional=both_ways)
        x += layer.norm("post_attention_layernorm", h)
        h = gated_mlp(layer.at("mlp"), c, layer.norm("pre_feedforward_layernorm", x))
        x += layer.norm("post_feedforward_layernorm", h)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def _ropes(c: Config) -> tuple[Rope, Rope]:
    c.local_rope.raw.setdefault("rope_theta", 1e4)
    return read_rope(c, c.local_rope, c.head_dim), read_rope(c, rope_keys(c, 1e6), c.head_dim)


GEMMA3 = Family(
    gemma3,
    # A published text_config lists only the keys that differ from these.
    {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    # transformers reads hidden_activation, and writes layer_types beside its private pattern.
    inert=any_value("hidden_act _sliding_window_pattern"),
    rope_adds_context=False,
)
