"""ModernBERT: an encoder with RoPE and gated MLPs, most of whose layers see only a window."""

from ferrule.models.config import ACTIVATIONS, Config, Family
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder, Residual
from ferrule.program.rules import PoolingMode, Rope
from ferrule.program.splits import Column, KvHeads, QueryHeads, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import any_value

SLIDES = {"sliding_attention": True, "full_attention": False}


def modernbert(b: Builder, c: Config) -> None:
    theta = c.positive("global_rope_theta")
    c.local_rope.raw.setdefault("rope_theta", c.positive("local_rope_theta", theta))
    ropes = [read_rope(c, keys, c.head_dim) for keys in (rope_keys(c, theta), c.local_rope)]
    period, window = c.size("global_attn_every_n_layers"), c.size("local_attention") // 2 + 1
    slides = c.by_layer("layer_types", SLIDES, [i % period > 0 for i in range(c.layers)])
    inner, bias = c.size("intermediate_size"), c.flag("mlp_bias")

    x = Residual(
        norm(b, c, "embeddings.norm", b.embed("embeddings.tok_embeddings", c.vocab, c.hidden))
    )
    for index, layer in enumerate(b.each("layers", c.layers)):
        h = norm(layer, c, "attn_norm", x) if index else x.value
        x += attention(layer.at("attn"), c, h, ropes[slides[index]], window * slides[index])
        h = norm(layer, c, "mlp_norm", x)
        h = layer.gated("mlp.Wi", "mlp.Wi", h, inner, Column(), c.activation, bias)
        x += layer.linear("mlp.Wo", h, c.hidden, Row(), bias)
    b.ignore("decoder")
    b.output("hidden", norm(b, c, "final_norm", x))


def norm(b: Builder, c: Config, name: str, x: Residual | Value) -> Value:
    return b.norm(name, x, c.number("norm_eps"), layer_norm=True, bias=c.flag("norm_bias"))


def attention(b: Builder, c: Config, x: Value, rope: Rope, window: int) -> Value:
    bias, keys = c.flag("attention_bias"), (c.hidden, KvHeads(c.heads, c.heads))
    q, k, v = b.fused("Wqkv", x, (c.hidden, QueryHeads(c.heads, c.heads)), keys, keys, bias=bias)
    return b.linear("Wo", b.encoder_attention(q, k, v, rope, window=window), c.hidden, Row(), bias)


def classifier(b: Builder, c: Config, x: Value, labels: int) -> tuple[PoolingMode, Value]:
    is_mean = c.choice("classifier_pooling", ["cls", "mean"], "cls") == "mean"
    mode: PoolingMode = "mean" if is_mean else "cls"
    activation = ACTIVATIONS[c.choice("classifier_activation", list(ACTIVATIONS), "gelu")]
    h = b.dense("head.dense", b.pool(x, mode), c.hidden, c.flag("classifier_bias"), activation)
    return mode, b.dense("classifier", norm(b, c, "head.norm", h), labels, bias=True)


MODERNBERT = Family(
    modernbert,
    {"hidden_activation": "gelu", "norm_eps": 1e-5, "max_position_embeddings": 8192}
    | {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0}
    | {"global_attn_every_n_layers": 3, "local_attention": 128},
    renames={"model.": ""},
    inert={
        **any_value("""
            classifier_* decoder_bias deterministic_flash_attn sparse_pred* layer_norm_eps
            initializer_cutoff_factor position_embedding_type reference_compile repad_logits_*
        """),
        **dict.fromkeys(["causal_mask", "is_causal"], (False,)),
    },
    classifier=classifier,
)
