"""Qwen2 and 2.5, with biases on q, k and v; Qwen3, which norms q and k instead; and its MoE.

Qwen3-VL is Qwen3 with three positions a token, and pictures' features added after its first layers.
"""

from collections.abc import Callable

from ferrule.models import inert
from ferrule.models.config import Config, Family
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.mistral import mixture
from ferrule.models.qwen_vision import deepstack_layers
from ferrule.models.rope import read_rope, rope_keys, with_image_axes
from ferrule.program.builder import Builder, ExpertNames
from ferrule.weights.unapplied import Inert

EXPERTS = ExpertNames()


def qwen(
    b: Builder,
    c: Config,
    version: int,
    sparse: Callable[[int], bool] = lambda _: False,
    names: ExpertNames = EXPERTS,
) -> None:
    rope, deepstack = read_rope(c, rope_keys(c), c.head_dim), 0
    if b.takes_images:
        rope, deepstack = with_image_axes(rope, c.rope, [24, 20, 20]), len(deepstack_layers(c))
    if not c.flag("use_sliding_window"):
        c.raw.pop("sliding_window", None)
    first_window = c.size("max_window_layers", 28, least=0)
    windows = c.windows(lambda index: index >= first_window)
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    b.load_image(x)
    for index, layer in enumerate(b.each("model.layers", c.layers)):
        h, block = layer.norm("input_layernorm", x), layer.at("self_attn")
        x += attention(block, c, h, rope, windows[index], qk_norm=version > 2, qkv_bias=version < 3)
        h, block = layer.norm("post_attention_layernorm", x), layer.at("mlp")
        if sparse(index):
            width, normalize = c.size("moe_intermediate_size"), c.flag("norm_topk_prob")
            x += mixture(block, c, h, names, width, normalize=normalize)
        else:
            x += gated_mlp(block, c, h)
        if index < deepstack:
            b.load_image(x, level=index + 1)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def qwen3_moe(b: Builder, c: Config, names: ExpertNames = EXPERTS) -> None:
    c.raw["max_window_layers"] = 0  # Its configs have the key, but a window covers every layer.
    dense, step = c.items("mlp_only_layers"), c.size("decoder_sparse_step", 1)
    qwen(b, c, 3, lambda index: index not in dense and (index + 1) % step == 0, names)


def qwen3_vl(b: Builder, c: Config, experts: bool) -> None:
    rope_keys(c, theta=5e5)
    if experts:
        qwen3_moe(b, c, ExpertNames(transposed=True))
    else:
        qwen(b, c, 3)


DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
NORMED: Inert = {"use_qk_norm": (True,)}
QWEN2 = Family(lambda b, c: qwen(b, c, 2), DEFAULTS, inert={"qkv_bias": (True,)})
QWEN3 = Family(lambda b, c: qwen(b, c, 3), DEFAULTS | {"head_dim": 128}, inert=NORMED)
QWEN3_MOE = Family(
    qwen3_moe,
    DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    inert={**NORMED, **inert.EXPERTS},
)
QWEN3_VL = Family(
    lambda b, c: qwen3_vl(b, c, experts=False),
    QWEN3.defaults | {"max_position_embeddings": 128000},
    inert=NORMED,
)
QWEN3_VL_MOE = Family(
    lambda b, c: qwen3_vl(b, c, experts=True),
    {"num_key_value_heads": 16, "max_position_embeddings": 128000}
    | {"num_experts_per_tok": 4, "norm_topk_prob": True},
    inert=QWEN3_MOE.inert,
)
