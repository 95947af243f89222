"""What the vision towers have in common, and SigLIP, which SmolVLM and Gemma 3 both use."""

from dataclasses import replace

from ferrule.models import inert
from ferrule.models.config import ACTIVATIONS, LARGEST_COUNT, Keys
from ferrule.models.llama import qkv
from ferrule.program.builder import Builder, Residual
from ferrule.program.parameters import Reshape
from ferrule.program.program import Program
from ferrule.program.rules import Activation, Rope
from ferrule.program.splits import Replicated
from ferrule.program.tower import PositionTable
from ferrule.program.values import Dtype, Value
from ferrule.weights.unapplied import Inert, any_value

ROW, COLUMN = 1, 2  # as Rope.axes numbers them
INERT: Inert = {
    **inert.COMMON,
    **any_value("max_position_embeddings tie_word_embeddings"),
    **dict.fromkeys(("num_channels", "in_channels"), (3,)),
}
# SmolVLM's configs repeat some of the processor's settings. No checkpoint's pooling head is used.
SIGLIP_INERT = any_value("size max_image_size use_base_siglip vision_use_head")


def dense(
    b: Builder, name: str, x: Value, width: int, activation: Activation | None = None
) -> Value:
    """Every rank runs the whole of a tower."""
    return b.linear(name, x, width, Replicated(), bias=True, activation=activation)


def patch_embedding(b: Builder, name: str, width: int, *kernel: int) -> Residual:
    """A convolution whose stride is its kernel is a linear of each patch's pixels."""
    stored = Reshape(f"{name}.weight", (width, 3, *kernel), (0, *range(2, 2 + len(kernel)), 1))
    patches, x = b.load_input("patches", stored.size // width), b.load_input("positions", width)
    x += b.reshaped_linear(name, b.branch(patches), width, stored, bias=True)
    return x


def head_count(v: Keys, key: str, default: int, width: int) -> int:
    heads = v.size(key, default)
    if width % heads or width // heads % 4:
        v.refuse(key, f"a number that divides hidden_size, {width}, into multiples of 4")
    return heads


def activation_of(v: Keys, key: str) -> Activation:
    return ACTIVATIONS[v.choice(key, list(ACTIVATIONS), "gelu_pytorch_tanh")]


def axial_rope(v: Keys, head_dim: int, theta: float, first: int, second: int) -> Rope:
    """Half of a head's pairs turn with each of a patch's two coordinates."""
    keys, count = v.section("rope_parameters"), head_dim // 4
    keys.choice("rope_type", ["axial", "default"], "axial")
    base = keys.positive("rope_theta", theta)
    keys.refuse_unread({}, overridable=False)
    frequencies = tuple(base ** (-pair / count) for pair in range(count))
    return Rope(2 * frequencies, axes=(first,) * count + (second,) * count)


def sum_of(x: Residual, count: int) -> Residual:
    """Of the `count` patches that lie side by side in x."""
    width = x.value.width // count
    total = Residual(x.value.front(width))
    for index in range(1, count):
        total += Value(x.value.buffer, width, index * width)
    return total


def siglip(b: Builder, v: Keys, defaults: dict[str, int]) -> tuple[Value, PositionTable, int]:
    """Gives the encoder's output, its positions and a patch's side."""
    v.raw = defaults | v.raw
    width, patch, inner = v.size("hidden_size"), v.size("patch_size"), v.size("intermediate_size")
    heads, activation = (
        head_count(v, "num_attention_heads", 1, width),
        activation_of(v, "hidden_act"),
    )
    side, eps = v.size("image_size", least=patch) // patch, v.number("layer_norm_eps", 1e-6)
    x = patch_embedding(b.at("embeddings"), "patch_embedding", width, patch, patch)
    for layer in b.each("encoder.layers", v.size("num_hidden_layers", most=LARGEST_COUNT)):
        h, block = layer.norm("layer_norm1", x, eps, layer_norm=True), layer.at("self_attn")
        q, k, values = qkv(block, h, heads, heads, width // heads, bias=True)
        x += dense(block, "out_proj", block.encoder_attention(q, k, values), width)
        h = layer.norm("layer_norm2", x, eps, layer_norm=True)
        x += dense(layer, "mlp.fc2", dense(layer, "mlp.fc1", h, inner, activation), width)
    table = b.vector("embeddings.position_embedding.weight", side * side, width)
    v.refuse_unread({**INERT, **SIGLIP_INERT}, overridable=False)
    return (
        b.norm("post_layernorm", x, eps, layer_norm=True),
        PositionTable(table, "grid", side),
        patch,
    )


def finish(b: Builder, dtype: Dtype) -> Program:
    """A tower's tensors may lie under `model`, and all others are another program's."""
    return replace(
        b.finish(0, dtype),
        ignored=("",),
        prefixes=("model.",),
        renames=(("vision_tower.vision_model.", "vision_tower."),),
    )
