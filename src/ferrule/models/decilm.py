"""DeciLM, as in Llama-Nemotron: a Llama whose layers have sizes of their own, or lack a block."""

from copy import copy

from ferrule.models.config import LARGEST_SIZE, Config, Family, Keys
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder
from ferrule.weights.unapplied import Inert, any_value

# The sizes of a block that is absent, and other kinds of block while they are off.
BLOCK_INERT: Inert = {
    **any_value("n_heads_in_group ffn_mult intermediate_size"),
    **dict.fromkeys(
        ["replace_with_linear", "unshifted_sink", "use_prefill_window_in_sink_attention"], (False,)
    ),
}


def decilm(b: Builder, c: Config) -> None:
    c.no_windows()
    rope, blocks = read_rope(c, rope_keys(c), c.head_dim), c.sections("block_configs")
    if len(blocks) < c.layers:
        c.refuse("block_configs", f"a list of {c.layers} layers")
    if all(block.section("attention").flag("no_op") for block in blocks[: c.layers]):
        c.refuse("block_configs", "a list in which some layer has attention")
    x = b.embed("model.embed_tokens", c.vocab, c.hidden)
    for layer, block in zip(b.each("model.layers", c.layers), blocks, strict=False):
        mixer, mlp = block.section("attention"), block.section("ffn")
        if not mixer.flag("no_op"):
            h = layer.norm("input_layernorm", x)
            x += attention(layer.at("self_attn"), _with_heads(c, mixer), h, rope)
        if not mlp.flag("no_op"):
            h = layer.norm("post_attention_layernorm", x)
            x += gated_mlp(layer.at("mlp"), c, h, _width(c, mlp))
        for keys in (block, mixer, mlp):
            keys.refuse_unread(BLOCK_INERT, overridable=False)
    b.logits("lm_head", b.norm("model.norm", x), c.vocab, c.tied)


def _with_heads(c: Config, mixer: Keys) -> Config:
    group, own = mixer.size("n_heads_in_group"), copy(c)
    if c.heads % group:
        mixer.refuse("n_heads_in_group", f"a divisor of num_attention_heads, {c.heads}")
    own.kv_heads = c.heads // group
    return own


def _width(c: Config, mlp: Keys) -> int:
    if "ffn_mult" not in mlp.raw:
        return mlp.size("intermediate_size")
    width = int(2 * mlp.positive("ffn_mult") * c.hidden / 3)
    if not 0 < width <= LARGEST_SIZE:
        mlp.refuse("ffn_mult", f"a factor that gives from 1 to {LARGEST_SIZE} columns")
    return -(-width // 256) * 256


DECILM = Family(decilm, inert=any_value("intermediate_size"))
