"""Qwen3-Next, Qwen3.5 and 3.6: three Gated DeltaNet layers to each one of gated attention."""

from dataclasses import replace

from ferrule.models import inert
from ferrule.models.config import LARGEST_COUNT, Config, Family, MtpLayer
from ferrule.models.llama import gated_mlp
from ferrule.models.mistral import mixture
from ferrule.models.rope import read_rope, rope_keys, with_image_axes
from ferrule.program.builder import Builder, ExpertNames, Residual, fused_parts
from ferrule.program.parameters import Part
from ferrule.program.splits import KvHeads, QueryHeads, Replicated, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import Inert, any_value

LAYER_TYPES = ("linear_attention", "full_attention")


def qwen_next(b: Builder, c: Config, sparse: bool, by_key_head: bool = False) -> None:
    b.ignore("mtp")
    b.norm_offset = 1.0
    dense, step = c.items("mlp_only_layers"), c.size("decoder_sparse_step", 1)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    b.load_image(x)
    for index, kind in enumerate(_layer_types(c)):
        layer = b.at(f"model.layers.{index}")
        h = layer.norm("input_layernorm", x)
        if kind == "linear_attention":
            x += gated_delta_net(layer.at("linear_attn"), c, h, by_key_head)
        else:
            x += gated_attention(layer.at("self_attn"), c, h)
        x += feed_forward(layer, c, x, sparse and index not in dense and (index + 1) % step == 0)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def gated_delta_net(b: Builder, c: Config, x: Value, by_key_head: bool) -> Value:
    """Qwen3-Next stores its projections `by_key_head`: all of one key head's rows lie together."""
    heads, key_heads = c.size("linear_num_value_heads"), c.size("linear_num_key_heads")
    if heads % key_heads:
        c.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {heads}")
    key_dim = c.size("linear_key_head_dim", most=LARGEST_COUNT)
    value_dim = c.size("linear_value_head_dim", most=LARGEST_COUNT)
    keys = key_heads * key_dim, KvHeads(heads, key_heads)
    values = heads * value_dim, QueryHeads(heads, key_heads)
    scalars = heads, QueryHeads(heads, key_heads)
    # Two products, because quantized checkpoints keep the second in floats.
    if by_key_head:
        q, k, v, z = b.fused("in_proj_qkvz", x, keys, keys, values, values, repeats=key_heads)
        beta, dt = b.fused("in_proj_ba", x, scalars, scalars, repeats=key_heads)
    else:
        qkv = fused_parts("in_proj_qkv", (keys, keys, values))
        q, k, v, z = b.linears(x, *qkv, Part("in_proj_z", *values))
        beta, dt = b.linears(x, Part("in_proj_b", *scalars), Part("in_proj_a", *scalars))
    kernel = c.size("linear_conv_kernel_dim", least=2, most=LARGEST_COUNT)
    q, k, v = b.short_conv("conv1d", q, k, v, kernel=kernel, bias=False, silu=True)
    b.norm_offset = 0.0  # This norm alone stores its gain as it is.
    mixed = b.norm("norm", b.linear_attention(q, k, v, dt, beta))
    return b.linear("out_proj", b.multiply(z, mixed, "silu"), c.hidden, Row())


def gated_attention(b: Builder, c: Config, x: Value) -> Value:
    queries = c.heads * c.head_dim, QueryHeads(c.heads, c.kv_heads)
    keys = c.kv_heads * c.head_dim, KvHeads(c.heads, c.kv_heads)
    bias, with_gate = c.flag("attention_bias"), fused_parts("q_proj", (queries, queries), c.heads)
    q, gate, k, v = b.linears(
        x, *with_gate, Part("k_proj", *keys), Part("v_proj", *keys), bias=bias
    )
    rope = read_rope(c, rope_keys(c), c.head_dim, partial=0.25)
    if b.takes_images:
        rope = with_image_axes(rope, c.rope, [11, 11, 10])
    mixed = b.attention(b.norm("q_norm", q), b.norm("k_norm", k), v, rope)
    return b.linear("o_proj", b.multiply(gate, mixed, "sigmoid"), c.hidden, Row(), bias)


def feed_forward(layer: Builder, c: Config, x: Residual, sparse: bool) -> Value:
    h, b = layer.norm("post_attention_layernorm", x), layer.at("mlp")
    if not sparse:
        return gated_mlp(b, c, h)
    shared = gated_mlp(b.at("shared_expert"), c, h, c.size("shared_expert_intermediate_size"))
    shared = b.multiply(b.router("shared_expert_gate", h, 1), shared, "sigmoid")
    width, normalize = c.size("moe_intermediate_size"), c.flag("norm_topk_prob", True)
    return mixture(b, c, h, ExpertNames(), width, normalize=normalize, shared=shared)


def mtp(sparse: bool, *count_keys: str) -> MtpLayer:
    def describe(root: Builder, c: Config, embedding: Residual, hidden: Residual) -> Value:
        b = root.at("mtp")
        b.norm_offset = 1.0
        normed = b.norm("pre_fc_norm_embedding", embedding), b.norm("pre_fc_norm_hidden", hidden)
        x = Residual(b.linear("fc", b.join(*normed), c.hidden, Replicated()))
        layer = b.at("layers.0")
        x += gated_attention(layer.at("self_attn"), c, layer.norm("input_layernorm", x))
        x += feed_forward(layer, c, x, sparse)
        return b.norm("norm", x)

    return MtpLayer(describe, count_keys)


def _layer_types(c: Config) -> list[str]:
    c.no_windows()
    c.choice("hidden_act", ["silu", "swish"], "silu")  # It also follows the convolution.
    period = c.size("full_attention_interval", 4)
    types = c.items("layer_types") or [LAYER_TYPES[(i + 1) % period == 0] for i in range(c.layers)]
    if len(types) < c.layers or any(name not in LAYER_TYPES for name in types):
        c.refuse("layer_types", f"{c.layers} times {' or '.join(LAYER_TYPES)}")
    return types[: c.layers]


DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
}
INERT: Inert = {
    **inert.EXPERTS,
    "mamba_ssm_dtype": None,  # States are always float32.
    # Which of these are read depends on the layers.
    **any_value("""
        linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
        linear_num_value_heads shared_expert_intermediate_size mtp_num_hidden_layers
    """),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "mtp_use_dedicated_embeddings": (False,),
}
QWEN3_NEXT = Family(
    lambda b, c: qwen_next(b, c, sparse=True, by_key_head=True),
    DEFAULTS | {"num_experts_per_tok": 10},
    inert=INERT,
    mtp=mtp(True),
)
QWEN3_5 = Family(
    lambda b, c: qwen_next(b, c, sparse=False),
    DEFAULTS | {"num_key_value_heads": 4},
    inert=INERT,
    mtp=mtp(False, "mtp_num_hidden_layers"),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    describe=lambda b, c: qwen_next(b, c, sparse=True),
    defaults=DEFAULTS,
    mtp=mtp(True, "mtp_num_hidden_layers"),
)
