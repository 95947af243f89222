"""The key of a sequence's sampling noise, which every executor derives in the same way."""

_MASK = 2**64 - 1


def noise_key(seed: int, choice: int) -> int:
    """64 well-mixed bits, so that nearby seeds and choices give unrelated streams."""
    return _mix((_mix(seed) + choice) & _MASK)


def _mix(x: int) -> int:
    """SplitMix64's step."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31
