"""Rotary position embeddings: the config's scaling rule, reduced to a table of frequencies."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ferrule.models.config import LARGEST_NUMBER, LARGEST_SIZE, SMALLEST_NUMBER, Config, Keys
from ferrule.program.rules import Rope
from ferrule.weights.spellings import TRAINED_LENGTH

KINDS = ["default", "linear", "llama3", "yarn", "dynamic", "proportional", "longrope", "su"]
PARTIAL = "partial_rotary_factor"
LONGROPE = ("longrope", "su")  # The second is its name in the first Phi-3 configs.


def rope_keys(c: Config, theta: float = 10000.0) -> Keys:
    """Those of the layers without a rope of their own. `theta` is the family's usual base."""
    keys = c.rope
    keys.raw.setdefault("rope_theta", theta)
    keys.raw.setdefault("rope_type", "default")
    # As in transformers, a length beside the object outranks the one in it.
    uses_length = keys.raw["rope_type"] in ("llama3", "yarn", *LONGROPE)
    if (trained := c.get(TRAINED_LENGTH)) and uses_length:
        keys.raw[TRAINED_LENGTH] = trained
    return keys


def no_rope(c: Config) -> None:
    """For a model that rotates nothing. Its config may still name a base."""
    keys = rope_keys(c)
    keys.get("rope_theta")
    keys.get(PARTIAL)
    keys.choice("rope_type", ["default"])


def context_length(c: Config, scaled: bool) -> int:
    trained, keys = c.size("max_position_embeddings", 2048), rope_keys(c)
    if keys.raw["rope_type"] in LONGROPE and not _is_long(c, keys):
        return min(trained, keys.size(TRAINED_LENGTH))
    if scaled and keys.choice("rope_type", KINDS) in ("linear", "yarn") and "factor" in keys.raw:
        original = keys.size(TRAINED_LENGTH, trained)
        return max(trained, min(int(original * keys.positive("factor")), LARGEST_SIZE))
    return trained


def read_rope(
    c: Config, keys: Keys, dim: int, interleaved: bool = False, partial: float | None = None
) -> Rope:
    """A family that can rotate part of a head gives its usual partial_rotary_factor."""
    kind = keys.choice("rope_type", KINDS, "default")
    share = keys.positive(PARTIAL, c.positive(PARTIAL, partial or 1))
    owner = keys if PARTIAL in keys.raw else c
    if share != 1 and partial is None and kind != "proportional":
        owner.refuse(PARTIAL, "1")
    if share > 1 or dim * share < 2 <= dim:
        owner.refuse(PARTIAL, "at most 1, and leave a pair of dims to rotate")
    if kind != "proportional":
        dim = int(dim * share)
    if dim % 2 and share != 1:
        owner.refuse(PARTIAL, "a share that is an even number of a head's dims")
    if dim % 2:
        c.refuse("head_dim", "even")
    theta = keys.positive("rope_theta")
    frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    if "frequency_divisors" in keys.raw:  # A GGUF file keeps Llama 3's rule only as these.
        frequencies /= _factors(keys, "frequency_divisors", dim // 2)
    magnitude = 1.0
    match kind:
        case "proportional":  # The pairs are those of a whole head, and the slow ones stand still.
            frequencies /= keys.positive("factor", 1)
            frequencies[int(share * dim // 2) :] = 0
        case "longrope" | "su":
            short, long = (_factors(keys, key, dim // 2) for key in ("short_factor", "long_factor"))
            frequencies /= long if _is_long(c, keys) else short
            magnitude = _longrope_magnitude(c, keys)
        case "dynamic":  # It begins past the trained length, which is where our context ends.
            keys.positive("factor", 1)
        case "linear":
            frequencies /= keys.positive("factor")
        case "llama3":
            frequencies = _slow_down(frequencies, keys, _llama3_ramp(frequencies, keys))
        case "yarn":
            frequencies = _slow_down(frequencies, keys, _yarn_ramp(c, keys, theta, dim))
            magnitude = _yarn_magnitude(keys) * keys.positive("attn_factor", 1)
    return Rope(tuple(frequencies.tolist()), magnitude, interleaved)


def with_image_axes(rope: Rope, keys: Keys, usual: list[int]) -> Rope:
    """Interleaved M-RoPE: the first pairs take turns at a token's time, its row and its column."""
    keys.raw.setdefault("mrope_section", usual)
    counts = keys.items("mrope_section")
    if len(counts) != 3 or any(type(count) is not int for count in counts):
        keys.refuse("mrope_section", "three whole numbers")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(j % 3 if j < 3 * counts[j % 3] else 0 for j in pairs))


def yarn_gain(keys: Keys, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(1, keys.positive("factor")))


def _is_long(c: Config, keys: Keys) -> bool:
    """One set of factors serves all requests, so that a cached key suits any that shares it."""
    return c.asked_context > keys.size(TRAINED_LENGTH, least=2)


def _factors(keys: Keys, key: str, count: int) -> NDArray[np.float64]:
    listed = keys.items(key)
    numbers = [x for x in listed if type(x) in (int, float)]
    if len(listed) != count or sum(SMALLEST_NUMBER <= x <= LARGEST_NUMBER for x in numbers) < count:
        keys.refuse(key, f"{count} positive numbers")
    return np.array(listed, np.float64)


def _longrope_magnitude(c: Config, keys: Keys) -> float:
    original = keys.size(TRAINED_LENGTH, least=2)
    factor = keys.positive("factor", c.size("max_position_embeddings") / original)
    usual = math.sqrt(1 + math.log(max(1, factor)) / math.log(original))
    return keys.positive("attention_factor", usual)


def _slow_down(
    frequencies: NDArray[np.float64], keys: Keys, ramp: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Keeps a frequency where the ramp is 0, and divides it by the factor where it is 1."""
    share = np.clip(ramp, 0, 1)
    return frequencies * (1 - share + share / keys.positive("factor"))


def _llama3_ramp(frequencies: NDArray[np.float64], keys: Keys) -> NDArray[np.float64]:
    turns = frequencies * keys.size(TRAINED_LENGTH) / math.tau
    low, high = keys.positive("low_freq_factor"), keys.positive("high_freq_factor")
    return (high - turns) / max(high - low, 1e-9)


def _yarn_ramp(c: Config, keys: Keys, theta: float, dim: int) -> NDArray[np.float64]:
    original = keys.size(TRAINED_LENGTH, c.size("max_position_embeddings"))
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
    own, overall = keys.number("mscale", 0), keys.number("mscale_all_dim", 0)
    if "attention_factor" in keys.raw:
        return keys.positive("attention_factor")
    if own and overall:
        return yarn_gain(keys, own) / yarn_gain(keys, overall)
    return yarn_gain(keys, 1)
