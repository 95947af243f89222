"""Gemma 4's text model: Gemma 3 with wider heads in its global layers.

The large ones take V from K there, and one has experts beside each MLP. The small ones give each
layer an embedding of its own, and their last layers attend to the KV of earlier ones.
"""

from dataclasses import replace
from typing import NamedTuple

from ferrule.models.config import LARGEST_COUNT, Config, Family, Keys
from ferrule.models.llama import gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder, ExpertNames, Residual
from ferrule.program.parameters import Part
from ferrule.program.rules import Rope, Routing
from ferrule.program.splits import KvHeads, QueryHeads, Replicated, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import any_value


class LayerShape(NamedTuple):
    window: int
    kv_heads: int
    head_dim: int


def gemma4(b: Builder, c: Config) -> None:
    first_shared = c.layers - c.size("num_kv_shared_layers", 0, least=0, most=c.layers)
    width, doubles = c.size("intermediate_size"), c.flag("use_double_wide_mlp")
    x = b.embed("model.embed_tokens", c.vocab, c.hidden, c.hidden**0.5)
    b.load_image(x)
    embeddings = per_layer_embeddings(b.at("model"), c, x.value)
    attended: dict[LayerShape, Value] = {}  # by the last layer of each shape that stores KV
    for index, shape in enumerate(_shapes(c)):
        layer, shares = b.at(f"model.layers.{index}"), index >= first_shared
        h, block = layer.norm("input_layernorm", x), layer.at("self_attn")
        if not shares:
            h = attended[shape] = attention(block, c, h, shape)
        elif shape in attended:
            h = shared_attention(block, c, h, shape, attended[shape])
        else:
            c.refuse("num_kv_shared_layers", "so few that a layer of each kind keeps its own KV")
        h = block.linear("o_proj", h, c.hidden, Row(), c.flag("attention_bias"))
        x += layer.norm("post_attention_layernorm", h)
        h = layer.norm("pre_feedforward_layernorm", x)
        h = gated_mlp(layer.at("mlp"), c, h, 2 * width if shares and doubles else width)
        if c.flag("enable_moe_block"):
            dense = layer.norm("post_feedforward_layernorm_1", h)
            h = b.add(dense, layer.norm("post_feedforward_layernorm_2", mixture(layer, c, x)))
        x += layer.norm("post_feedforward_layernorm", h)
        if embeddings:
            x += gated_embedding(layer, c, b.total(x), embeddings[index])
        b.rescale(x, layer.vector("layer_scalar", 1))
    cap = c.number("final_logit_softcapping", 0)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied, cap=cap)


def attention(b: Builder, c: Config, x: Value, shape: LayerShape) -> Value:
    split = KvHeads(c.heads, shape.kv_heads)
    keys, values = (Part(name, shape.kv_heads * shape.head_dim, split) for name in KV_PROJECTIONS)
    if c.flag("attention_k_eq_v") and not shape.window:
        q, k = b.linears(x, _queries(c, shape), keys, bias=c.flag("attention_bias"))
        v = b.norm(None, k, in_place=False)
    else:
        q, k, v = b.linears(x, _queries(c, shape), keys, values, bias=c.flag("attention_bias"))
        v = b.norm(None, v)
    q, k = b.norm("q_norm", q), b.norm("k_norm", k)
    sees_images_whole = b.takes_images and c.raw.get("use_bidirectional_attention") == "vision"
    both_ways = sees_images_whole and shape.window > 0
    return b.attention(q, k, v, _rope(c, shape), 1, shape.window, bidirectional=both_ways)


def shared_attention(b: Builder, c: Config, x: Value, shape: LayerShape, earlier: Value) -> Value:
    b.ignore(*KV_PROJECTIONS, "k_norm")  # Google's checkpoints hold them all the same.
    (q,) = b.linears(x, _queries(c, shape), bias=c.flag("attention_bias"))
    return b.shared_attention(b.norm("q_norm", q), earlier)


def mixture(b: Builder, c: Config, x: Residual) -> Value:
    """The router and the experts read one norm of the residual, each with its own gain."""
    experts = c.size("num_experts", most=LARGEST_COUNT)
    routing = Routing(c.size("top_k_experts", most=experts))
    width = c.size(c.spelling("moe_intermediate_size", "expert_intermediate_size"))
    h = b.norm(None, x)
    routed = b.multiply(h, b.vector("router.scale", c.hidden), scale=c.hidden**-0.5)
    logits = b.router("router.proj", routed, experts)
    h = b.multiply(h, b.vector("pre_feedforward_layernorm_2.weight", c.hidden))
    scales = "router.per_expert_scale"
    return b.experts(ExpertNames(), h, logits, routing, width, c.activation, scales=scales)


def per_layer_embeddings(b: Builder, c: Config, embedding: Value) -> list[Value]:
    """For each layer, the sum of a row of a second table and a projection of the first one's."""
    width = c.size("hidden_size_per_layer_input", 0, least=0)
    if not width:
        return []
    if c.size("vocab_size_per_layer_input", c.vocab) != c.vocab:
        c.refuse("vocab_size_per_layer_input", f"the vocab_size, {c.vocab}")
    own = b.embed("embed_tokens_per_layer", c.vocab, c.layers * width, width**0.5).value
    projected = b.linear("per_layer_model_projection", embedding, own.width, Replicated())
    # Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by hidden.
    by_layer = replace(projected, heads=c.layers)
    both = b.add(b.norm("per_layer_projection_norm", by_layer, c.eps * c.hidden), own)
    return [Value(both.buffer, width, index * width) for index in range(c.layers)]


def gated_embedding(b: Builder, c: Config, x: Value, embedding: Value) -> Value:
    gate = b.linear("per_layer_input_gate", x, embedding.width, Replicated())
    h = b.multiply(gate, embedding, c.activation, scale=2**-0.5)
    h = b.linear("per_layer_projection", h, c.hidden, Replicated())
    return b.norm("post_per_layer_input_norm", h)


def _queries(c: Config, shape: LayerShape) -> Part:
    return Part("q_proj", c.heads * shape.head_dim, QueryHeads(c.heads, shape.kv_heads))


def _rope(c: Config, shape: LayerShape) -> Rope:
    if shape.window:
        c.local_rope.raw.setdefault("rope_theta", 1e4)
        return read_rope(c, c.local_rope, shape.head_dim)
    if not c.rope.raw:
        c.rope.raw |= {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    return read_rope(c, rope_keys(c, 1e6), shape.head_dim)


def _shapes(c: Config) -> list[LayerShape]:
    """Google gives the global layers' sizes once, and transformers writes them for each."""
    windows = [*c.windows(lambda index: (index + 1) % 6 != 0)[:-1], 0]  # The last is always global.
    listed, digits = c.section("per_layer_config"), len(str(c.layers - 1))
    shapes = []
    for index, window in enumerate(windows):
        kv_heads, head_dim, key = c.kv_heads, c.head_dim, "num_key_value_heads"
        keys: Keys = c
        if "per_layer_config" in c.raw:
            keys = listed.section(listed.spelling(*(f"{index:0{n}}" for n in range(1, digits + 1))))
            kv_heads = keys.size(key, kv_heads)
            head_dim = keys.size("head_dim", head_dim, most=LARGEST_COUNT)
            keys.refuse_unread({}, overridable=False)
        elif not window:
            head_dim = c.size("global_head_dim", 512, most=LARGEST_COUNT)
            if c.flag("attention_k_eq_v"):
                kv_heads = c.size(key := "num_global_key_value_heads", kv_heads)
        if c.heads % kv_heads:
            keys.refuse(key, f"a divisor of num_attention_heads, {c.heads}")
        shapes.append(LayerShape(window, kv_heads, head_dim))
    return shapes


KV_PROJECTIONS = ("k_proj", "v_proj")
GEMMA4 = Family(
    gemma4,
    {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    },
    inert={
        # Each size stays in a config that has its feature off.
        **any_value("""
            num_experts top_k_experts moe_intermediate_size expert_intermediate_size
            vocab_size_per_layer_input num_global_key_value_heads
        """),
        "use_bidirectional_attention": (False, "vision"),
    },
    rope_adds_context=False,
)
# The 12B model differs in how it takes images and sound, and in these defaults.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults=GEMMA4.defaults
    | {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024},
)
