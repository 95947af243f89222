"""What takes the place of the language head in a model that embeds or classifies."""

from ferrule.config.flags import either, quoted
from ferrule.models.config import Config, Family
from ferrule.program.builder import Builder
from ferrule.program.rules import Activation, PoolingMode, SoftCap
from ferrule.program.values import Value
from ferrule.utils.errors import StartError
from ferrule.weights.pipeline import Dense, Pipeline
from ferrule.weights.unapplied import any_value

TANH = SoftCap(1.0)
DENSE_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": TANH,
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
TORCH_NORM_EPS = 1e-5
# The front end applies these.
INERT = any_value("""
    sbert_ce_default_activation_function sentence_transformers is_matryoshka matryoshka_dimensions
""")


def add_head(b: Builder, c: Config, family: Family, pipeline: Pipeline) -> PoolingMode:
    """After the family has described its network, up to the output "hidden"."""
    hidden, mode = b.take_output("hidden"), pipeline.mode
    if pipeline.task == "classify" and not mode:
        labels = len(c.section("id2label").raw) or c.size("num_labels", 2)
        mode, x = (family.classifier or _score_last_token)(b, c, hidden, labels)
    else:
        b.ignore("pooler", "classifier", "head", "score")
        mode = mode or ("mean" if family.classifier else "last")
        x = b.pool(hidden, mode)
    for stage in pipeline.stages:
        if isinstance(stage, Dense):
            x = _dense(b, stage, x)
        else:
            x = b.norm(f"{stage.folder}.norm", x, TORCH_NORM_EPS, layer_norm=True)
    b.output("pooled", x)
    return mode


def _score_last_token(b: Builder, c: Config, x: Value, labels: int) -> tuple[PoolingMode, Value]:
    return "last", b.dense("score", b.pool(x, "last"), labels, bias=False)


def _dense(b: Builder, stage: Dense, x: Value) -> Value:
    if (name := stage.activation_function.rpartition(".")[2]) not in DENSE_ACTIVATIONS:
        raise StartError(
            f"{stage.folder}/config.json: activation_function is {quoted(name)}; it must be "
            f"{either(tuple(DENSE_ACTIVATIONS))}."
        )
    activation = DENSE_ACTIVATIONS[name]
    return b.dense(f"{stage.folder}.linear", x, stage.out_features, stage.bias, activation)
