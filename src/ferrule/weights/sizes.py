"""How much memory a program's weights take, known without reading any."""

from ferrule.core.program import Dtype, ExpertWeights, HeadWeights, Parameter, Vector
from ferrule.weights.floats import DTYPES


def weight_bytes(weight: Parameter, dtype: Dtype) -> int:
    if isinstance(weight, Vector):
        return 4 * weight.size
    if isinstance(weight, ExpertWeights):
        return weight.count * weight_bytes(weight.weight, dtype)
    if isinstance(weight, HeadWeights):
        return weight.count * weight.rows * weight.weight.columns * DTYPES[dtype].itemsize
    element = 4 if weight.role == "router" else DTYPES[dtype].itemsize
    return element * weight.rows * weight.columns
