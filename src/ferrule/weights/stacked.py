"""Shows experts that are stacked in one tensor as a module each, so that any reader serves them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ferrule.program.builder import fused_parts
from ferrule.program.parameters import ExpertWeights, FusedRows
from ferrule.utils.errors import StartError
from ferrule.weights.floats import Array
from ferrule.weights.stored import FLOATS, Stored

# What follows a stacked tensor's name, after "." or "_", and the word for it in a module.
WORDS = {"": "weight", "blocks": "weight", "scales": "weight_scale", "scale": "weight_scale"}
WORDS |= {"scale_inv": "weight_scale_inv"}
WORDS |= {word: word for word in ("weight", "bias", "input_scale", "input_global_scale")}
WORDS |= {
    f"weight_{end}": f"weight_{end}"
    for end in ("scale", "scale_inv", "scale_2", "global_scale", "packed", "zero_point", "shape")
}


class Unstacked(NamedTuple):
    """One expert's share of a stacked tensor."""

    source: str  # that tensor's name
    module: str
    word: str
    stored: Stored
    within: FusedRows | None  # if the share holds the expert's other parts too


def unstack(
    weights: ExpertWeights, tensors: Mapping[str, Stored], prefix: str
) -> Iterator[Unstacked]:
    """Nothing, if these experts are not stacked."""
    parts, columns = weights.weight.parts, weights.weight.columns
    places: list[FusedRows | None] = [None] * len(parts)
    if len(weights.stacked) < len(parts):
        repeats = parts[0].rows if weights.interleaved else 1
        places = [p.within for p in fused_parts("", [(p.rows, p.split) for p in parts], repeats)]
    for part, name, within in zip(parts, weights.stacked * len(parts), places, strict=False):
        stem = prefix + name.removesuffix(".weight")
        names = {f"{stem}{joint}{end}": end for end in WORDS if end for joint in "._"} | {stem: ""}
        found = {stored: end for stored, end in names.items() if stored in tensors}
        main = next((n for n, end in found.items() if end in ("", "weight")), None)
        rows = within.total if within else part.rows
        transposed = False
        if main:
            shape = tensors[main].shape
            # transformers writes some families back as [count, rows, columns].
            transposed = weights.transposed and (shape[2:] == (rows,) or shape[1:2] != (rows,))
            wanted = weights.count, *((columns, rows) if transposed else (rows, columns))
            if tensors[main].type in FLOATS and shape != wanted:
                raise _misshapen(main, shape, f"{list(wanted)}")
        for source, end in found.items():
            whole, word = tensors[source], WORDS[end]
            if whole.shape not in ((), (1,)) and whole.shape[0] != weights.count:
                raise _misshapen(source, whole.shape, f"{weights.count} experts")
            for number in range(weights.count):
                share = _share(whole, number, transposed)
                yield Unstacked(source, part.module.format(number), word, share, within)


def _share(whole: Stored, number: int, transposed: bool) -> Stored:
    if whole.shape in ((), (1,)):  # one scale for all
        return whole
    shape = whole.shape[1:]
    if len(shape) == 3:  # MXFP4, as [rows, blocks, bytes]
        shape = shape[0], shape[1] * shape[2]
    read = partial(_read, whole, number, shape, transposed)
    return replace(whole, shape=shape[::-1] if transposed else shape, read=read)


def _read(whole: Stored, number: int, shape: tuple[int, ...], transposed: bool) -> Array:
    values = whole.read()[number : number + 1].reshape(shape)
    return values.T if transposed else values


def _misshapen(name: str, shape: tuple[int, ...], wanted: str) -> StartError:
    return StartError(
        f"The tensor {name} has the shape {list(shape)}; config.json calls for {wanted}."
    )
