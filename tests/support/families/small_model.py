"""What the shared tests need to know about a family, and config values that several use."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM

from tests.support.oracle import random_model

ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
WRONG_BASE = {"rope_parameters": ROPE | {"rope_theta": 2000.0}}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72}
RESIDUAL_WRITERS = ("o_proj.weight", "o_b_proj.weight", "down_proj.weight", "experts.down_proj")


def save_pretrained(model, folder):
    model.to(torch.bfloat16).save_pretrained(folder)


def from_pretrained(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@dataclass(frozen=True)
class SmallModel:
    model_type: str  # as transformers knows it
    config: dict  # over `SMALL` in oracle.py
    # Each is a rule that the checkpoint was not made with: config overrides, or a `Filled`.
    faults: list = field(default_factory=list)
    tweak: Callable = lambda model: None  # changes the random weights so that its features matter
    build: Callable = random_model  # (model_type, **config) -> a model
    save: Callable = save_pretrained  # (model, folder), under the publisher's names
    load: Callable = from_pretrained  # (folder, dtype) -> the oracle's model
    hybrid: bool = False  # it has recurrent state, so tests/models/test_hybrids.py runs it


@dataclass(frozen=True)
class Filled:
    """A fault for a feature with no key: tensors whose names hold `part` get one value."""

    part: str
    value: float = 0.0
