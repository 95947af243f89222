"""OLMo 3: a norm after each block and none before it, and norms on q and k across all heads."""

from ferrule.models.config import Config, Family
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder


def olmo3(b: Builder, c: Config) -> None:
    # Only the layers without a window scale their RoPE.
    c.local_rope.raw.setdefault("rope_theta", rope_keys(c, 5e5).raw["rope_theta"])
    global_rope, local_rope = (read_rope(c, keys, c.head_dim) for keys in (c.rope, c.local_rope))
    windows = c.windows(lambda index: (index + 1) % 4 != 0)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for layer, window in zip(b.each("model.layers", c.layers), windows, strict=True):
        block, rope = layer.at("self_attn"), local_rope if window else global_rope
        h = attention(block, c, b.branch(x), rope, window, qk_norm=True, across_heads=True)
        x += layer.norm("post_attention_layernorm", h)
        x += layer.norm("post_feedforward_layernorm", gated_mlp(layer.at("mlp"), c, b.branch(x)))
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


OLMO3 = Family(olmo3, {"rms_norm_eps": 1e-5, "sliding_window": 4096})
