"""BERT, which norms after each addition; and RoBERTa, whose positions start after its pad id."""

from dataclasses import replace
from functools import partial

from ferrule.models.config import Config, Family
from ferrule.models.pooling import TANH
from ferrule.models.rope import no_rope
from ferrule.program.builder import Builder, Residual
from ferrule.program.parameters import Part
from ferrule.program.rules import PoolingMode
from ferrule.program.splits import Column, KvHeads, QueryHeads, Row
from ferrule.program.values import Value
from ferrule.weights.unapplied import any_value


def bert(b: Builder, c: Config, padding: int | None = None) -> None:
    no_rope(c)
    c.choice("position_embedding_type", ["absolute"], "absolute")
    if c.flag("is_decoder"):
        c.refuse("is_decoder", "false")
    eps, inner = c.number("layer_norm_eps"), c.size("intermediate_size")
    first_position = 0 if padding is None else padding + 1
    positions = c.size("max_position_embeddings", least=first_position + 1)
    c.raw["max_position_embeddings"] = positions - first_position  # so many are usable

    def normed(block: Builder, x: Residual) -> Residual:
        return Residual(block.norm("LayerNorm", x, eps, layer_norm=True))

    tables = b.at("embeddings")
    x = tables.embed("word_embeddings", c.vocab, c.hidden)
    x += tables.learned(
        "token_type_embeddings", "token_type_ids", c.size("type_vocab_size"), c.hidden
    )
    x += tables.learned("position_embeddings", "positions", positions, c.hidden, padding)
    x = normed(tables, x)
    for layer in b.each("encoder.layer", c.layers):
        x += attention(layer.at("attention"), c, x.value)
        x = normed(layer.at("attention.output"), x)
        h = layer.linear("intermediate.dense", x.value, inner, Column(), True, c.activation)
        x += layer.linear("output.dense", h, c.hidden, Row(), bias=True)
        x = normed(layer.at("output"), x)
    b.ignore("cls", "lm_head")
    b.output("hidden", x.value)


def attention(b: Builder, c: Config, x: Value) -> Value:
    q, k, v = b.linears(
        x,
        Part("self.query", c.hidden, QueryHeads(c.heads, c.heads)),
        Part("self.key", c.hidden, KvHeads(c.heads, c.heads)),
        Part("self.value", c.hidden, KvHeads(c.heads, c.heads)),
        bias=True,
    )
    return b.linear("output.dense", b.encoder_attention(q, k, v), c.hidden, Row(), bias=True)


def roberta(b: Builder, c: Config) -> None:
    b.ignore("pooler")
    bert(b, c, padding=c.size("pad_token_id", 1, least=0))


def classifier(
    inner: str, outer: str, b: Builder, c: Config, x: Value, labels: int
) -> tuple[PoolingMode, Value]:
    h = b.dense(inner, b.pool(x, "cls"), c.hidden, bias=True, activation=TANH)
    return "cls", b.dense(outer, h, labels, bias=True)


BERT = Family(
    bert,
    {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
    | {"max_position_embeddings": 512, "type_vocab_size": 2},
    renames={"roberta.": "", "bert.": "", "Norm.gamma": "Norm.weight", "Norm.beta": "Norm.bias"},
    inert=any_value("output_past directionality pooler_*"),
    classifier=partial(classifier, "pooler.dense", "classifier"),
)
ROBERTA = replace(
    BERT,
    describe=roberta,
    classifier=partial(classifier, "classifier.dense", "classifier.out_proj"),
)
