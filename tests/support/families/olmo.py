"""OLMo 3."""

from tests.support.families.small_model import ROPE, YARN, Filled, SmallModel


def unequal_heads(model):
    """So that a norm across the heads differs from one for each."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight[: len(weight) // 2] *= 2


FAMILIES = {
    "olmo3": SmallModel(
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": 40}
        | {"rope_parameters": {"full_attention": YARN, "sliding_attention": ROPE}},
        [
            {"sliding_window": 80},
            {"rope_parameters": {"full_attention": ROPE}},
            {"rope_parameters": {"sliding_attention": YARN}},
            Filled("k_norm", 1),
            Filled("post_feedforward_layernorm", 1),
        ],
        unequal_heads,
    ),
}
