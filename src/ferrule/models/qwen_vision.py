"""The vision tower of Qwen3-VL and Qwen3.5, which takes a picture of any size in one pass."""

from math import isqrt

from ferrule.models import vision
from ferrule.models.config import LARGEST_COUNT, Config, Keys
from ferrule.models.vision import dense
from ferrule.program.builder import Builder
from ferrule.program.splits import KvHeads, QueryHeads
from ferrule.program.tower import PositionTable, Tower
from ferrule.program.values import Dtype, Value

EPS = 1e-6
MOST_TOKENS = 16384  # as in the published processors


def deepstack_layers(c: Config) -> list[int]:
    """The tower's layers whose states are added after the text model's first layers, in order."""
    v = c.section("vision_config")
    v.raw.setdefault("deepstack_visual_indexes", [8, 16, 24])
    listed = v.items("deepstack_visual_indexes")
    return [index for index in range(_depth(v)) if index in listed]


def tower(c: Config, dtype: Dtype, deepstack: bool) -> Tower:
    v, encoder, projector = c.section("vision_config"), Builder(EPS), Builder(EPS)
    patch, merge = v.size("patch_size", 16), v.size("spatial_merge_size", 2)
    frames, width = v.size("temporal_patch_size", 2), v.size("hidden_size", 1152)
    if v.size("out_hidden_size", 3584) != c.hidden:
        v.refuse("out_hidden_size", f"the text model's hidden_size, {c.hidden}")
    tapped = deepstack_layers(c) if deepstack else []
    _encode(encoder.at("visual"), v, width, (frames, patch, patch), tapped)

    b, joined = projector.at("visual"), width * merge**2
    last, *taps = (b.load_input(name, joined) for name in ("hidden", *map(str, tapped)))
    features = [_merger(b.at("merger"), b.branch(last), c.hidden)]
    for merger, x in zip(b.each("deepstack_merger_list", len(taps)), taps, strict=True):
        features.append(_merger(merger, merger.norm("norm", x, layer_norm=True), c.hidden))
    b.output("features", b.join(*features))

    entries = v.size("num_position_embeddings", 2304)
    if isqrt(entries) ** 2 != entries:
        v.refuse("num_position_embeddings", "a square number")
    table = PositionTable(b.vector("pos_embed.weight", entries, width), "grid", isqrt(entries))
    v.refuse_unread({**vision.INERT, "deepstack_visual_indexes": None}, overridable=False)
    programs = vision.finish(encoder, dtype), vision.finish(projector, dtype)
    return Tower(*programs, table, patch, merge, MOST_TOKENS, frames=frames)


def _encode(b: Builder, v: Keys, width: int, kernel: tuple[int, ...], tapped: list[int]) -> None:
    heads, inner = vision.head_count(v, "num_heads", 16, width), v.size("intermediate_size", 4304)
    rope = vision.axial_rope(v, width // heads, 1e4, vision.ROW, vision.COLUMN)
    activation = vision.activation_of(v, "hidden_act")
    queries, keys = (width, QueryHeads(heads, heads)), (width, KvHeads(heads, heads))
    x = vision.patch_embedding(b.at("patch_embed"), "proj", width, *kernel)
    for index, layer in enumerate(b.each("blocks", _depth(v))):
        h, block = layer.norm("norm1", x, layer_norm=True), layer.at("attn")
        q, k, values = block.fused("qkv", h, queries, keys, keys, bias=True)
        x += dense(block, "proj", block.encoder_attention(q, k, values, rope), width)
        h = dense(
            layer, "mlp.linear_fc1", layer.norm("norm2", x, layer_norm=True), inner, activation
        )
        x += dense(layer, "mlp.linear_fc2", h, width)
        if index in tapped:
            b.output(str(index), b.branch(x))
    b.output("hidden", b.norm("merger.norm", x, layer_norm=True))


def _merger(b: Builder, x: Value, width: int) -> Value:
    return dense(b, "linear_fc2", dense(b, "linear_fc1", x, x.width, "gelu"), width)


def _depth(v: Keys) -> int:
    return v.size("depth", 27, most=LARGEST_COUNT)
