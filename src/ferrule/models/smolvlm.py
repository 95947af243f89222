"""SmolVLM and Idefics3: Llama, and SigLIP on each square tile of a picture."""

from dataclasses import replace

from ferrule.models.config import Config, Family
from ferrule.models.llama import llama
from ferrule.models.multimodal import text_model
from ferrule.models.vision import finish, siglip
from ferrule.program.builder import Builder
from ferrule.program.splits import Replicated
from ferrule.program.tower import Tower
from ferrule.program.values import Dtype
from ferrule.weights.unapplied import any_value

SIGLIP = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
SIGLIP |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}


def tower(c: Config, dtype: Dtype) -> Tower:
    """A token's patches are joined, which the paper calls a pixel shuffle, and projected."""
    encoder, projector, merge = Builder(c.eps), Builder(c.eps), c.size("scale_factor", 2)
    hidden, positions, patch = siglip(
        encoder.at("vision_model"), c.section("vision_config"), SIGLIP
    )
    if positions.side % merge:
        c.refuse("scale_factor", f"a divisor of the {positions.side} patches on a tile's side")
    encoder.output("hidden", hidden)
    x = projector.branch(projector.load_input("hidden", hidden.width * merge**2))
    name = "connector.modality_projection.proj"
    projector.output("features", projector.linear(name, x, c.hidden, Replicated()))
    programs, tokens = (finish(encoder, dtype), finish(projector, dtype)), positions.side // merge
    return Tower(*programs, positions, patch, merge, tokens**2, fixed=True)


# Keys of the Idefics2 code that it was trained with, which transformers does not read.
INERT = any_value("""
    scale_factor pixel_shuffle_factor perceiver_config neftune_noise_alpha
""") | {"use_resampler": (False,), "qk_layer_norms": (False,)}
SMOLVLM = replace(
    text_model(Family(llama, inert=INERT), tower),
    renames={"model.text_model.": "model."},
)
