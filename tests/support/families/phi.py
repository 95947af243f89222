"""Phi-3, with a window, and Phi-4-mini, with partial RoPE and LongRoPE."""

from tests.support.families.small_model import ROPE, WRONG_BASE, SmallModel

SHORT, LONG = [1, 1.5, 2, 3, 4, 6], [2, 4, 8, 16, 24, 32]
LONGROPE = ROPE | {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG}
LONGROPE |= {"partial_rotary_factor": 0.75}
WHOLE_HEADS = {"partial_rotary_factor": 1.0, "short_factor": [*SHORT, 6, 6], "long_factor": [1] * 8}

FAMILIES = {
    "phi3": SmallModel("phi3", {"sliding_window": 40}, [WRONG_BASE, {"sliding_window": None}]),
    "phi4_mini": SmallModel(
        "phi3",
        {"rope_parameters": LONGROPE, "tie_word_embeddings": True}
        | {"original_max_position_embeddings": 512, "max_position_embeddings": 16384},
        [
            {"rope_parameters": {"short_factor": LONG}},
            {"rope_parameters": {"attention_factor": 1.0}},
            {"rope_parameters": WHOLE_HEADS},
        ],
    ),
}
