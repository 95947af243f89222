"""Kimi K2.5 and later: DeepSeek-V3 beside a vision tower. K2 itself is named as DeepSeek-V3."""

from dataclasses import replace

from ferrule.models.deepseek import V3
from ferrule.models.multimodal import text_model
from ferrule.weights.unapplied import any_value

PROJECTOR_KEYS = any_value("projection_hidden_size projection_layer_norm_eps")
# transformers saves the layers under the name that Moonshot gives to the tower's.
RENAMES = {"language_model.model.blocks.": "language_model.model.layers."}
KIMI_K25 = text_model(replace(V3, renames=RENAMES, inert={**V3.inert, **PROJECTOR_KEYS}))
