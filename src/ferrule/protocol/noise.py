"""A sequence's sampling noise, which every executor derives in the same way."""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def noise_key(seed: int, choice: int) -> int:
    """64 well-mixed bits, so that nearby seeds and choices give unrelated streams."""
    return _mix((_mix(seed) + choice) & _MASK)


def gumbel_noise(key: int, position: int, tokens: list[int]) -> NDArray[np.float64]:
    """What the samplers add to these tokens' scaled logits before they take the largest."""
    a = _scramble(np.array([(key + position * 0x9E3779B9) % 2**32], np.uint32))
    b = _scramble(np.uint32(key >> 32) ^ a)
    bits = _scramble(_scramble(np.array(tokens, np.uint32) + a) ^ b)
    return -np.log(-np.log(((bits >> 9) + 0.5) * 2.0**-23))


def _scramble(x: NDArray[np.integer]) -> NDArray[np.integer]:
    """Takes and gives uint32."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def _mix(x: int) -> int:
    """SplitMix64's step."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31
