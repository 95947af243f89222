"""How much memory a program's weights take, known without reading any."""

from ferrule.program.parameters import ExpertWeights, HeadWeights, Parameter, Vector, Weight
from ferrule.program.program import Program
from ferrule.program.values import Dtype
from ferrule.weights.blocks import BLOCK_TYPES
from ferrule.weights.floats import DTYPES
from ferrule.weights.forms import BLOCKS
from ferrule.weights.schemes import Scheme


def weight_bytes(program: Program, scheme: Scheme) -> int:
    return sum(_bytes(weight, program.dtype, scheme) for weight in program.weights)


def _bytes(weight: Parameter, dtype: Dtype, scheme: Scheme) -> int:
    if isinstance(weight, Vector):
        return 4 * weight.held_size
    if isinstance(weight, Weight) and weight.original:
        return 0
    if isinstance(weight, HeadWeights):
        return weight.count * weight.rows * weight.weight.columns * DTYPES[dtype].itemsize
    one, count = (
        (weight.weight, len(weight.held)) if isinstance(weight, ExpertWeights) else (weight, 1)
    )
    columns, form = one.held.columns, scheme.form(weight)
    if form == BLOCKS:
        types = scheme.block_types(
            weight if isinstance(weight, Weight) else weight.expert(weight.held[0])
        )
        return count * sum(
            len(rows) * (BLOCK_TYPES[name].row_bytes(len(columns), columns.start) + 4 * one.bias)
            for name, rows in zip(types, one.held.rows, strict=True)
        )
    if form:
        row = form.cut(columns).row_bytes(len(columns))
    else:
        row = len(columns) * DTYPES["float32" if one.keeps_float32 else dtype].itemsize
    return count * one.rows * (row + 4 * one.bias)
