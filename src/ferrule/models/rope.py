"""Rotary position embeddings: the config's scaling rule, reduced to a table of frequencies."""

import math

import numpy as np
from numpy.typing import NDArray

from ferrule.core.program import Rope
from ferrule.models.config import LARGEST_SIZE, Config, Keys

KINDS = ["default", "linear", "llama3", "yarn", "dynamic"]


def rope_keys(c: Config, theta: float = 10000.0, parameters: Keys | None = None) -> Keys:
    """transformers 5 has one object; 4 keeps the base outside it. An override may use either."""
    parameters = parameters or c.section("rope_parameters")
    keys = c.section("rope_scaling") if "rope_scaling" in c.raw else parameters
    theta = c.raw.get("rope_theta", parameters.raw.get("rope_theta", theta))
    keys.raw.setdefault("rope_theta", theta)
    keys.raw.setdefault("rope_type", keys.raw.get("type", "default"))
    return keys


def context_length(c: Config, scaled: bool) -> int:
    trained, keys = c.size("max_position_embeddings", 2048), rope_keys(c)
    if scaled and keys.choice("rope_type", KINDS) in ("linear", "yarn") and "factor" in keys.raw:
        original = keys.size("original_max_position_embeddings", trained)
        return max(trained, min(int(original * keys.positive("factor")), LARGEST_SIZE))
    return trained


def read_rope(c: Config, keys: Keys, dim: int, interleaved: bool = False) -> Rope:
    if dim % 2:
        c.refuse("head_dim", "even")
    if keys.number("partial_rotary_factor", c.number("partial_rotary_factor", 1)) != 1:
        c.refuse("partial_rotary_factor", "1")
    if keys.raw.get("llama_4_scaling_beta"):
        keys.refuse("llama_4_scaling_beta", "null, as Ferrule does not compute that")
    theta = keys.positive("rope_theta")
    frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    magnitude = 1.0
    # Dynamic scaling begins past the trained length, which is where our context ends.
    match keys.choice("rope_type", KINDS, "default"):
        case "linear":
            frequencies /= keys.positive("factor")
        case "llama3":
            frequencies = _slow_down(frequencies, keys, _llama3_ramp(frequencies, keys))
        case "yarn":
            frequencies = _slow_down(frequencies, keys, _yarn_ramp(c, keys, theta, dim))
            magnitude = _yarn_magnitude(keys)
    return Rope(tuple(frequencies.tolist()), magnitude, interleaved)


def yarn_gain(keys: Keys, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(1, keys.positive("factor")))


def _slow_down(
    frequencies: NDArray[np.float64], keys: Keys, ramp: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Keeps a frequency where the ramp is 0, and divides it by the factor where it is 1."""
    share = np.clip(ramp, 0, 1)
    return frequencies * (1 - share + share / keys.positive("factor"))


def _llama3_ramp(frequencies: NDArray[np.float64], keys: Keys) -> NDArray[np.float64]:
    turns = frequencies * keys.size("original_max_position_embeddings") / math.tau
    low, high = keys.positive("low_freq_factor"), keys.positive("high_freq_factor")
    return (high - turns) / max(high - low, 1e-9)


def _yarn_ramp(c: Config, keys: Keys, theta: float, dim: int) -> NDArray[np.float64]:
    original = keys.size("original_max_position_embeddings", c.size("max_position_embeddings"))
    if theta <= 1:
        keys.refuse("rope_theta", "above 1")

    def pair_with(turns: float) -> float:
        return dim * math.log(original / (turns * math.tau)) / (2 * math.log(theta))

    low, high = pair_with(keys.positive("beta_fast", 32)), pair_with(keys.positive("beta_slow", 1))
    if keys.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return (np.arange(dim // 2, dtype=np.float64) - low) / (high - low or 0.001)


def _yarn_magnitude(keys: Keys) -> float:
    if "attention_factor" in keys.raw:
        return keys.positive("attention_factor")
    own, overall = keys.number("mscale", 0), keys.number("mscale_all_dim", 0)
    if own and overall:
        return yarn_gain(keys, own) / yarn_gain(keys, overall)
    return yarn_gain(keys, 1)
