"""MiniMax-M2."""

from tests.support.families.olmo import unequal_heads
from tests.support.families.small_model import EXPERTS, Filled, SmallModel

FAMILIES = {
    "minimax_m2": SmallModel(
        "minimax_m2",
        EXPERTS | {"head_dim": 24, "rotary_dim": 12},
        [
            {"rope_parameters": {"partial_rotary_factor": 1.0}},
            Filled("e_score_correction_bias"),
            Filled("q_norm", 1),
        ],
        unequal_heads,
    ),
}
