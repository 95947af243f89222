"""The text model inside a checkpoint that also takes images or sound.

weights/config.py has already lifted its text_config to the top of the config.
"""

from collections.abc import Callable
from dataclasses import replace

from ferrule.models.config import Config, Family
from ferrule.program.builder import Builder
from ferrule.program.tower import Tower
from ferrule.program.values import Dtype
from ferrule.weights.unapplied import any_value

# The encoders of other inputs, and what joins them to the text model.
TOWERS = (
    *("vision_tower", "vision_model", "visual", "audio_tower", "connector"),
    *("multi_modal_projector", "mm_projector", "embed_vision", "embed_audio", "vision_embedder"),
)
# Keys beside text_config that concern only those inputs.
TOWER_KEYS = any_value("""
    vision_* audio_* image_* video_* mm_tokens_per_image use_unified_vision_chunk ignore_index
    language_model_only
""")


def text_model(family: Family, tower: Callable[[Config, Dtype], Tower] | None = None) -> Family:
    """The family, also as it is stored inside a multimodal model.

    Publishers put it under `language_model.model` or under `model.language_model`.
    """

    def describe(b: Builder, c: Config) -> None:
        b.ignore(*TOWERS)
        b.at("model").ignore(*TOWERS)
        family.describe(b, c)

    return replace(
        family,
        describe=describe,
        tower=tower,
        renames={"model.language_model.": "language_model.model.", **family.renames},
        prefixes=("language_model.", *family.prefixes),
        inert={**TOWER_KEYS, **family.inert},
    )
