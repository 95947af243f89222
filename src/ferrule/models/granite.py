"""Granite, which is Llama with four multipliers; and GraniteMoE, which adds Mixtral's experts."""

from ferrule.models.config import Config, Family
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.mistral import MIXTURE_INERT, mixture
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder, ExpertNames

EXPERTS = ExpertNames(stacked_gate_up="input_linear.weight", stacked_down="output_linear.weight")


def granite(b: Builder, c: Config, sparse: bool = False) -> None:
    c.no_windows()
    rope = read_rope(c, rope_keys(c), c.head_dim)
    scale, residual = c.positive("attention_multiplier", 1), c.number("residual_multiplier", 1)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden, c.number("embedding_multiplier", 1))
    for layer in b.each("model.layers", c.layers):
        h = layer.norm("input_layernorm", x)
        x += residual * attention(layer.at("self_attn"), c, h, rope, scale=scale)
        h = layer.norm("post_attention_layernorm", x)
        if sparse:
            block, width = layer.at("block_sparse_moe"), c.size("intermediate_size")
            x += residual * mixture(block, c, h, EXPERTS, width, router="router.layer")
        else:
            x += residual * gated_mlp(layer.at("mlp"), c, h)
    divisor = c.positive("logits_scaling", 1)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied, 1 / divisor)


GRANITE = Family(granite)
GRANITE_MOE = Family(
    lambda b, c: granite(b, c, sparse=True),
    {"num_experts_per_tok": 2},
    renames={
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
        ".router.weight": ".router.layer.weight",
    },
    inert=MIXTURE_INERT,
)
