"""Granite 4: Granite's multipliers, Mamba-2 in most layers or in none, and optional experts."""

from dataclasses import replace

from ferrule.models.config import Config
from ferrule.models.granite import EXPERTS, GRANITE_MOE
from ferrule.models.llama import attention
from ferrule.models.mamba import MambaKeys, mamba2
from ferrule.models.mistral import mixture
from ferrule.models.rope import no_rope, read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.program.splits import Column, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import any_value

MAMBA = MambaKeys(
    *("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"),
    *("mamba_conv_bias", "mamba_proj_bias"),
)
MAMBA_TYPES, ATTENTION_TYPES = ("mamba", "linear_attention"), ("attention", "full_attention")


def granite_hybrid(b: Builder, c: Config) -> None:
    rope = None
    if c.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope":
        rope = read_rope(c, rope_keys(c), c.head_dim)
    else:
        no_rope(c)
    scale, residual = c.positive("attention_multiplier", 1), c.number("residual_multiplier", 1)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden, c.number("embedding_multiplier", 1))
    for layer, kind in zip(b.each("model.layers", c.layers), _layer_types(c), strict=True):
        h = layer.norm("input_layernorm", x)
        if kind in MAMBA_TYPES:
            x += residual * mamba(layer.at("mamba"), c, h)
        else:
            x += residual * attention(layer.at("self_attn"), c, h, rope, scale=scale)
        x += residual * feed_forward(layer, c, layer.norm("post_attention_layernorm", x))
    divisor = c.positive("logits_scaling", 1)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied, 1 / divisor)


def mamba(b: Builder, c: Config, x: Value) -> Value:
    c.choice("hidden_act", ["silu", "swish"], "silu")  # It also follows the convolution.
    if c.get("mamba_d_head", "auto") == "auto":
        c.raw["mamba_d_head"] = c.size("mamba_expand", 2) * c.hidden // c.size(MAMBA.heads)
    return mamba2(b, c, x, MAMBA, c.eps)


def feed_forward(layer: Builder, c: Config, x: Value) -> Value:
    b, width = layer.at("shared_mlp"), c.size("shared_intermediate_size")
    inner = b.gated("input_linear", "input_linear", x, width, Column(), c.activation)
    shared = b.linear("output_linear", inner, c.hidden, Row())
    if not c.size("num_local_experts", least=0):
        return shared
    b, width = layer.at("block_sparse_moe"), c.size("intermediate_size")
    return mixture(b, c, x, EXPERTS, width, router="router.layer", shared=shared)


def _layer_types(c: Config) -> list[str]:
    c.no_windows()
    types = c.items(c.spelling("layer_types", "layers_block_type")) or ["mamba"] * c.layers
    if len(types) < c.layers or any(name not in MAMBA_TYPES + ATTENTION_TYPES for name in types):
        c.refuse("layer_types", f"{c.layers} times mamba or attention")
    return types[: c.layers]


GRANITE_HYBRID = replace(
    GRANITE_MOE,
    describe=granite_hybrid,
    defaults={
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    },
    inert={
        **GRANITE_MOE.inert,
        # A config keeps these when it has no such layer.
        **any_value(" ".join(MAMBA)),
        **any_value("mamba_expand time_step_limit intermediate_size num_experts_per_tok"),
        **any_value("mamba_chunk_size init_method"),  # They concern training.
        "normalization_function": ("rmsnorm",),
    },
)
