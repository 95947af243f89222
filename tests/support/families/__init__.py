"""A small random checkpoint of each family. Each module here lists its own in `FAMILIES`."""

from copy import deepcopy
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

from tests.support.families.small_model import RESIDUAL_WRITERS

FAMILIES = {
    name: small
    for module in iter_modules(__path__)
    for name, small in getattr(import_module(f"{__name__}.{module.name}"), "FAMILIES", {}).items()
}


def each_family(*quick, among=FAMILIES):
    """Parameters for a costly test, which runs all but the `quick` families only under `full`."""
    return [pytest.param(name, marks=[pytest.mark.full] * (name not in quick)) for name in among]


def family_model(name, **changes):
    small = FAMILIES[name]
    model = small.build(small.model_type, **deepcopy(small.config | changes))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    with torch.no_grad():
        small.tweak(model)
    return model


def write_family(folder, name, **changes):
    FAMILIES[name].save(family_model(name, **changes), folder)
    return folder


def write_clearly_routed(folder, name, **changes):
    """Its routers choose by margins that rounding cannot cross, since a flip moves a logprob far.

    They read one channel for each expert, which only the embedding writes.
    """
    model = family_model(name, **changes)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    routers = [tensor for key, tensor in tensors.items() if key.endswith("mlp.gate.weight")]
    experts, embedding = len(routers[0]), model.model.embed_tokens.weight
    with torch.no_grad():
        ranking = torch.rand(len(embedding), experts).argsort()
        embedding[:, :experts] = torch.linspace(1, -1, experts)[ranking]
        for router in routers:
            router.copy_(torch.eye(*router.shape))
        for key, tensor in tensors.items():
            if key.endswith(RESIDUAL_WRITERS):
                tensor[..., :experts, :] = 0
            elif key.endswith("post_attention_layernorm.weight"):
                tensor[:experts] = 1
            elif key.endswith("e_score_correction_bias"):
                tensor.zero_()
    FAMILIES[name].save(model, folder)
    return folder
