"""Each activation, with its formula in NumPy."""

import math

import numpy as np

from ferrule.program.rules import ClampedSwiglu, SoftCap


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": sigmoid,
    SoftCap(3.0): lambda x: 3 * np.tanh(x / 3),
    ClampedSwiglu(2.0, 1.702, 1.0): lambda x: np.minimum(x, 2) * sigmoid(1.702 * np.minimum(x, 2)),
    ClampedSwiglu(2.0, after_silu=True): lambda x: np.minimum(x * sigmoid(x), 2),
}


def gated(activation, gate, up):
    if isinstance(activation, ClampedSwiglu):
        up = up.clip(-activation.limit, activation.limit) + activation.shift
    return ACTIVATIONS[activation](gate) * up
