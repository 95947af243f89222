"""The vision towers of Gemma 3, which is SigLIP, and of Gemma 4. Both average a token's patches."""

from dataclasses import replace
from math import isqrt

from ferrule.models import vision
from ferrule.models.config import LARGEST_COUNT, Config, Keys
from ferrule.program.builder import Builder, Residual
from ferrule.program.parameters import Reshape
from ferrule.program.rules import Rope
from ferrule.program.splits import Replicated
from ferrule.program.tower import PositionTable, Tower
from ferrule.program.values import Dtype, Value

SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
SIGLIP |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
MOST_TOKENS = 1120  # the largest budget that Gemma 4's processor takes


def gemma3_tower(c: Config, dtype: Dtype) -> Tower:
    v, encoder = c.section("vision_config"), Builder(c.eps)
    hidden, positions, patch = vision.siglip(encoder.at("vision_tower"), v, SIGLIP)
    encoder.output("hidden", hidden)
    tokens = c.size("mm_tokens_per_image", 256)
    if isqrt(tokens) ** 2 != tokens or positions.side % isqrt(tokens):
        c.refuse("mm_tokens_per_image", f"the square of a divisor of {positions.side}")
    merge, projector = positions.side // isqrt(tokens), Builder(c.eps)
    b = projector.at("multi_modal_projector")
    b.norm_offset = 1.0
    x = vision.sum_of(b.load_input("hidden", hidden.width * merge**2), merge**2)
    # Dividing a norm's input by n is the same as multiplying its epsilon by n squared.
    h = b.norm("mm_soft_emb_norm", x, v.number("layer_norm_eps", 1e-6) * merge**4)
    stored = Reshape("mm_input_projection_weight", (hidden.width, c.hidden), (1, 0))
    b.output("features", b.reshaped_linear("mm_input_projection", h, c.hidden, stored))
    programs = vision.finish(encoder, dtype), vision.finish(projector, dtype)
    return Tower(*programs, positions, patch, merge, tokens, fixed=True)


def gemma4_tower(c: Config, dtype: Dtype) -> Tower:
    v = c.section("vision_config")
    width, eps = v.size("hidden_size", 768), v.number("rms_norm_eps", 1e-6)
    patch, merge = v.size("patch_size", 16), v.size("pooling_kernel_size", 3)
    encoder, projector = Builder(eps), Builder(eps)
    b, side = encoder.at("vision_tower"), v.size("position_embedding_size", 10240)
    table = b.vector("patch_embedder.position_embedding_table", 2, side, width)
    patches, x = b.load_input("patches", 3 * patch**2), b.load_input("positions", width)
    x += b.linear("patch_embedder.input_proj", b.branch(patches), width, Replicated())
    _gemma4_layers(b, v, x)
    b.output("hidden", b.total(x))

    b = projector.at("vision_tower")
    x, scale = (
        vision.sum_of(b.load_input("hidden", width * merge**2), merge**2),
        width**0.5 / merge**2,
    )
    # x lacks the factor `scale`, with which float16 would overflow. The norm's epsilon has it.
    if v.flag("standardize"):
        b.shift(x, b.vector("std_bias", width), -1 / scale)
        b.rescale(x, b.vector("std_scale", width))
    h, name = b.norm(None, x, eps / scale**2), "embed_vision.embedding_projection"
    b.output("features", projector.linear(name, h, c.hidden, Replicated()))
    # The processor decides how many tokens a picture gets.
    known = {**vision.INERT, "attention_bias": (False,), "default_output_length": None}
    v.refuse_unread(known | {"global_head_dim": None}, overridable=False)
    programs = vision.finish(encoder, dtype), vision.finish(projector, dtype)
    pad = c.size("pad_token_id", 0, least=0, most=c.vocab - 1)
    most = min(MOST_TOKENS, side // merge)  # so that a picture one token high has its positions
    positions = PositionTable(table, "axes", side)
    return Tower(*programs, positions, patch, merge, most, signed=True, pad_token=pad)


def _gemma4_layers(b: Builder, v: Keys, x: Residual) -> None:
    width, inner = x.value.width, v.size("intermediate_size", 3072)
    activation, dim = vision.activation_of(v, "hidden_activation"), v.size("head_dim", 64)
    if dim % 4:
        v.refuse("head_dim", "a multiple of 4")
    rope = vision.axial_rope(v, dim, 100.0, vision.COLUMN, vision.ROW)
    for layer in b.each("encoder.layers", v.size("num_hidden_layers", 16, most=LARGEST_COUNT)):
        h, block = layer.norm("input_layernorm", x), layer.at("self_attn")
        h = _clipped(block.at("o_proj"), v, _attention(block, v, h, rope, dim), width)
        x += layer.norm("post_attention_layernorm", h)
        h = layer.norm("pre_feedforward_layernorm", x)
        gate, up = (_clipped(layer.at(f"mlp.{n}_proj"), v, h, inner) for n in ("gate", "up"))
        h = _clipped(layer.at("mlp.down_proj"), v, b.multiply(gate, up, activation), width)
        x += layer.norm("post_feedforward_layernorm", h)


def _attention(b: Builder, v: Keys, x: Value, rope: Rope, dim: int) -> Value:
    heads, kv_heads = v.size("num_attention_heads", 12), v.size("num_key_value_heads", 12)
    if heads % kv_heads:
        v.refuse("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")

    def rotated(name: str, count: int) -> Value:
        """Gemma pairs dims within each half of a head, and Ferrule across the halves. Swapping the
        middle quarters of both q and k makes the two alike, and changes no score.
        """
        shape, quarter = (count * dim, x.width), dim // 4
        stored = Reshape("linear.weight", shape, (0, 2, 1, 3), (count, 2, 2, quarter * x.width))
        y = replace(_clipped(b.at(f"{name}_proj"), v, x, count * dim, stored), heads=count)
        order = (range(index * quarter, (index + 1) * quarter) for index in (0, 2, 1, 3))
        return b.norm(f"{name}_norm", y, pieces=tuple(order))

    q, k = rotated("q", heads), rotated("k", kv_heads)
    values = b.norm(None, replace(_clipped(b.at("v_proj"), v, x, kv_heads * dim), heads=kv_heads))
    return b.encoder_attention(q, k, values, rope, 1)


def _clipped(b: Builder, v: Keys, x: Value, width: int, stored: Reshape | None = None) -> Value:
    """A linear whose input and output may each be held within stored bounds."""
    if not v.flag("use_clipped_linears"):
        return b.reshaped_linear("linear", x, width, stored)
    y = b.reshaped_linear("linear", b.clamp(x, "input_min", "input_max"), width, stored)
    return b.clamp(y, "output_min", "output_max")
