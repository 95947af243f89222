"""Finds the tensors that a program names, and accounts for every one in the checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.config.flags import either
from ferrule.program.parameters import (
    ExpertWeights,
    FusedRows,
    HeadWeights,
    Parameter,
    Part,
    Vector,
    Weight,
)
from ferrule.program.program import Program
from ferrule.utils.errors import StartError
from ferrule.weights import cache_scales
from ferrule.weights.disk_cache import WeightCache
from ferrule.weights.floats import DTYPES, Array, convert, to_float32
from ferrule.weights.forms import Coded, Form, Matrix, Quantized
from ferrule.weights.head_blocks import with_row_scales
from ferrule.weights.identity import digest_of
from ferrule.weights.integers import IntegerQuantizer
from ferrule.weights.quantize import Quantizer
from ferrule.weights.readers import Gptq, Module, Need, QuantReader
from ferrule.weights.reshaped import as_matrices
from ferrule.weights.schemes import FLOAT, Scheme
from ferrule.weights.stacked import unstack
from ferrule.weights.stored import FLOATS, NUMPY_TYPES, TYPES, Stored
from ferrule.weights.tensors import list_tensors
from ferrule.weights.windows import Window, row_index, stored_rows

# Tables that old checkpoints store and the config determines.
TABLES: tuple[str, ...] = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
TABLES += ("embeddings.position_ids", "embeddings.token_type_ids")
# What calibration found for activations, which stay in floats here.
ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".output_zero_point", ".q_scale", ".q_zero_point", ".prob_scale"),
)
HEAD = "lm_head"
STRIP_VALUES = 2**20  # compared at a time


class Checkpoint:
    # An executor may set this, to make integer weights in a way of its own.
    adapt: Callable[[IntegerQuantizer], IntegerQuantizer] | None = None
    cache: WeightCache | None = None
    lender: "Checkpoint"  # holds the program's borrowed weights, if it has any

    def __init__(
        self,
        folder: Path,
        program: Program,
        scheme: Scheme = FLOAT,
        load_format: str = "auto",
        borrower: Program | None = None,
        stored: dict[str, Stored] | None = None,
    ) -> None:
        """Refuses a checkpoint that does not match the program, before any weight is read.

        `stored` stands for the tensors in the folder's own files.
        """
        self._folder, self._dtype = folder, DTYPES[program.dtype]
        stored = stored or list_tensors(folder, load_format)
        self._prefix, tensors = _renamed(stored, program)
        for side in program.side_folders:
            found = list_tensors(folder / side, load_format)
            tensors |= {f"{self._prefix}{side}.{name}": one for name, one in found.items()}
        self._tensors = tensors
        self._readers: dict[str, QuantReader] = {}
        self._within: dict[str, FusedRows] = {}  # by module, for experts that were stacked
        self._sources: dict[str, str] = {}  # the stored name of each tensor of theirs
        self._unstack(program)
        as_matrices(program, tensors, self._prefix)
        scheme = with_row_scales(scheme, program, self._tensors, self._prefix)
        self._unclaimed = set(tensors)
        lent = filter(_is_borrowed, borrower.weights if borrower else [])
        for weight in [*filterfalse(_is_borrowed, program.weights), *lent]:
            self._claim_all(weight, scheme)
        self._cache_scales = self._claim_cache_scales(program, scheme)
        for name in sorted(self._unclaimed):
            own = name.removeprefix(self._prefix)
            if own.startswith(program.ignored) or own.endswith(TABLES + ACTIVATION_SCALES):
                continue
            if not own.startswith(f"{HEAD}.weight"):
                stored_as = self._sources.get(name, name)
                raise StartError(
                    f"The tensor {stored_as} is left over: config.json has no use for it."
                )
            self._require_tied(own, program.embedding.parts[0].module + own.removeprefix(HEAD))
        # As the headers tell it: tools leave modules in floats without saying so.
        self.scheme = replace(scheme, reader=self._readers.get, permutes=self._permutes)

    def for_cache(self, program: Program, element: str) -> Program:
        """With the ops that a KV cache of this type needs. Only FP8 is scaled."""
        return self._cache_scales.apply(program) if element == "fp8_e4m3" else program

    def matrix(self, weight: Weight) -> Matrix:
        return self._matrix(weight, self.scheme.form(weight) if self._one_order(weight) else None)

    def matrices(self, weights: ExpertWeights | HeadWeights) -> Iterator[Matrix]:
        """One for each head, dense; or for each expert, all of one Form, in the weight's parts."""
        weight = weights.weight
        if isinstance(weights, HeadWeights):
            self._require_no_bias(weight)
            (whole,) = self._pieces(self._parts(weight), None, None, self._dtype)
            for head in whole.reshape(weights.count, -1, weight.columns):
                rows = head[weights.first : weights.first + weights.rows]
                yield Matrix([np.ascontiguousarray(rows.T if weights.transposed else rows)])
        else:
            experts = list(map(weights.expert, weights.held))
            form = self.scheme.form(weights) if all(map(self._one_order, experts)) else None
            yield from (self._matrix(expert, form) for expert in experts)

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        values = to_float32(self._read(vector.name)).reshape(-1) + np.float32(vector.offset)
        return np.concatenate([values[row_index(p)] for p in vector.pieces or [range(vector.size)]])

    def integers(self, name: str) -> NDArray[np.int64] | None:
        """A tensor that no op reads, if it is there."""
        if not (stored := self._tensors.get(self._prefix + name)):
            return None
        if stored.type not in NUMPY_TYPES:
            raise self._fault(name, f"holds {stored.type}; it must hold integers")
        return self._read(name).astype(np.int64)

    def _orders(self, weight: Weight) -> set[bytes | None]:
        orders = set()
        for part in weight.parts:
            if reader := self._readers.get(part.module):
                order = reader.order(self._module(self._located(part), weight.columns))
                orders.add(None if order is None else order.tobytes())
        return orders

    def _one_order(self, weight: Weight) -> bool:
        """Parts that permute their columns differently cannot share a product."""
        return len(self._orders(weight)) < 2

    def _permutes(self, weight: Weight) -> bool:
        return any(self._orders(weight))

    def _matrix(self, weight: Weight, form: Form | None) -> Matrix:
        source, bias = self.lender if weight.borrowed else self, None
        if weight.bias:
            held = zip(map(source._located, weight.parts), weight.held.rows, strict=True)
            bias = np.concatenate([source._bias(part, rows) for part, rows in held])
            bias *= weight.held.columns.start == 0  # The ranks' sum must hold it once.
        else:
            source._require_no_bias(weight)
        parts = source._parts(weight)
        dtype = DTYPES["float32"] if weight.keeps_float32 else self._dtype
        if weight.row_ids or weight.borrowed:  # It takes this checkpoint's form, not its own.
            parts = [self._selected_rows(part, weight, dtype) for part in parts]
        return Matrix(self._pieces(parts, weight.role, form, dtype), bias)

    def _bias(self, part: Part, rows: range) -> NDArray[np.float32]:
        whole = self.vector(Vector(f"{part.module}.bias", part.module_rows))
        return whole[row_index(stored_rows(rows, part.within))]

    def _require_no_bias(self, weight: Weight) -> None:
        for part in weight.parts:
            name = f"{part.module}.bias"
            if self._prefix + name in self._tensors and to_float32(self._read(name)).any():
                raise self._fault(name, "is not zero, and config.json calls for no bias")

    def _require_tied(self, head: str, table: str) -> None:
        """Many checkpoints store the head of a tied model. It must be a copy of the embedding."""
        pair = self._tensors[self._prefix + head], self._tensors.get(self._prefix + table)
        if not (pair[1] and _equal(pair[0], pair[1], self._dtype)):
            raise self._fault(
                head,
                "differs from the embedding, but tie_word_embeddings is true in config.json. To "
                "use it, as transformers does, pass --json-model-override-args "
                """'{"tie_word_embeddings": false}'""",
            )

    def _selected_rows(self, part: Window, weight: Weight, dtype: np.dtype[np.generic]) -> Window:
        values = part.values.expand() if isinstance(part.values, Coded) else part.values
        origin = digest_of([part.origin, weight.borrowed, weight.row_ids, str(weight.held)])
        if weight.row_ids:
            selected = self._dense(part.name, values[list(weight.row_ids)], dtype)
            return Window(part.name, selected, None, origin)
        return replace(part, values=self._dense(part.name, values, dtype), origin=origin)

    def _pieces(
        self, parts: list[Window], role: str | None, form: Form | None, dtype: np.dtype[np.generic]
    ) -> Any:
        """A Matrix's parts: all of the form, or else all of the type.

        A shard that cannot be held as codes is still rounded to them, as the whole would be.
        """
        quantizer = self.scheme.at_load.get(role) if role else None
        pieces: list[Array | Coded] = []
        for part in parts:
            values = part.values
            if quantizer and not isinstance(values, Coded):
                values = self._quantize(part, values, quantizer)
            if not form and isinstance(values, Coded):
                values = self._dense(part.name, values, dtype)
            values = part.trim(values)
            pieces.append(values if form else self._dense(part.name, values, dtype))
        return pieces

    def _parts(self, weight: Weight) -> list[Window]:
        held = zip(weight.parts, weight.held.rows, strict=True)
        return [self._part(self._located(part), rows, weight) for part, rows in held]

    def _part(self, part: Part, rows: range, weight: Weight) -> Window:
        name = f"{part.module}.weight"
        if reader := self._readers.get(part.module):
            module, rows_there = self._module(part, weight.columns), stored_rows(rows, part.within)
            return Window.read(name, reader, module, rows_there, weight.held.columns)
        floats, origin = self._floats(part, weight.columns), str(part.within or "")
        return Window.on(name, floats, rows, weight.held.columns, origin)

    def _floats(self, part: Part, columns: int) -> Array:
        whole = self._tensors[f"{self._prefix}{part.module}.weight"].read()
        return whole[row_index(stored_rows(range(part.rows), part.within))]

    def _located(self, part: Part) -> Part:
        return (
            replace(part, within=self._within[part.module]) if part.module in self._within else part
        )

    def _module(self, part: Part, columns: int) -> Module:
        return Module(self._prefix + part.module, part.module_rows, columns, self._tensors)

    def _quantize(self, part: Window, values: Array, quantizer: Quantizer) -> Quantized:
        if isinstance(quantizer, IntegerQuantizer) and self.adapt:
            quantizer = self.adapt(quantizer)
        key = f"{part.name} {part.origin} {values.shape} {quantizer.form}"
        if self.cache and (kept := self.cache.get(key)):
            return kept
        try:
            quantized = quantizer(values)
        except FloatingPointError:
            fault = "holds NaN or infinity, so it cannot be quantized"
            raise self._fault(part.name, fault) from None
        if self.cache:
            self.cache.put(key, quantized)
        return quantized

    def _dense(self, name: str, values: Array | Coded, dtype: np.dtype[np.generic]) -> Array:
        try:
            with np.errstate(over="raise"):
                return convert(values.expand() if isinstance(values, Coded) else values, dtype)
        except FloatingPointError:
            advice = "; use --dtype bfloat16" if dtype == np.float16 else ""
            raise self._fault(name, f"holds a value too large for its type here{advice}") from None

    def _read(self, name: str) -> Array:
        return np.ascontiguousarray(self._tensors[self._prefix + name].read())

    def _fault(self, name: str, fault: str) -> StartError:
        name = self._prefix + name
        return StartError(f"The tensor {self._sources.get(name, name)} {fault}.")

    def _unstack(self, program: Program) -> None:
        """Puts a module for each expert in the place of the tensors that hold them all."""
        for weights in (w for w in program.weights if isinstance(w, ExpertWeights)):
            shares = unstack(weights, self._tensors, self._prefix)
            for source, module, word, stored, within in shares:
                name = f"{self._prefix}{module}.{word}"
                if name in self._tensors:
                    raise _doubled(self._sources.get(name, name), source)
                self._tensors[name], self._sources[name] = stored, source
                if within:
                    self._within[module] = within
        for source in set(self._sources.values()):
            del self._tensors[source]

    def _claim_cache_scales(self, program: Program, scheme: Scheme) -> cache_scales.CacheScales:
        found: dict[str, dict[str, Stored]] = {op.module: {} for op in program.attentions}
        for name in sorted(self._unclaimed):
            module, _, word = name.removeprefix(self._prefix).rpartition(".")
            owner = module if module in found else module.rpartition(".")[0]
            if word in cache_scales.WORDS and owner in found:
                found[owner][name] = self._tensors[name]
                self._unclaimed.remove(name)
        return cache_scales.CacheScales(found, scheme.cache_bits)

    def _claim_all(self, weight: Parameter, scheme: Scheme) -> None:
        if isinstance(weight, Vector):
            self._claim(
                weight.name, Need(FLOATS, (weight.size,) if weight.shape is None else weight.shape)
            )
        elif isinstance(weight, HeadWeights):
            self._claim_all(weight.weight, scheme)
        elif isinstance(weight, Weight):
            for part in weight.parts:
                self._claim_module(self._located(part), weight, scheme)
        else:
            for expert in map(weight.expert, range(weight.count)):
                self._claim_all(expert, scheme)

    def _claim_module(self, part: Part, weight: Weight, scheme: Scheme) -> None:
        name, rows, module = part.module, part.module_rows, self._module(part, weight.columns)
        if weight.ids_below:
            self._claim(f"{name}.weight", Need(("int32", "int64"), (rows, weight.columns)))
            ids = self._read(f"{name}.weight")
            if ids.min() < 0 or ids.max() >= weight.ids_below:
                raise self._fault(name, f"must hold numbers from 0 to {weight.ids_below - 1}")
            return
        needs = {"weight": Need(FLOATS, (rows, weight.columns))}
        reader = scheme.reader(module.name)
        if reader:
            quantized = reader.needs(module)
            plain = self._tensors.get(f"{module.name}.weight")
            if not plain or plain.type not in FLOATS or sum(map(module.has, quantized | needs)) > 1:
                self._readers[name], needs = reader, quantized
        # AutoGPTQ gives every linear a bias, of zeros if the model has none.
        if weight.bias or isinstance(reader, Gptq):
            needs["bias"] = Need(FLOATS, (rows,), optional=not weight.bias)
        for word, need in needs.items():
            self._claim(f"{name}.{word}", need)

    def _claim(self, name: str, need: Need) -> None:
        stored = self._tensors.get(self._prefix + name)
        if not stored:
            if need.optional:
                return
            raise self._fault(name, f"is missing from {self._folder}")
        if stored.type not in need.types:
            raise self._fault(
                name, f"holds {stored.type}; config.json calls for {either(need.types)}"
            )
        if not need.fits(stored.shape):
            raise self._fault(
                name,
                f"has the shape {list(stored.shape)}; config.json calls for {list(need.shape)}",
            )
        self._unclaimed.discard(self._prefix + name)


def tied_names(stored: dict[str, Stored], program: Program) -> dict[str, str]:
    """For each name that a tied head may be stored under, the stored name of the embedding."""
    linears = (weight for weight in program.weights if isinstance(weight, Weight))
    if program.pooling or any(p.module.endswith(HEAD) for w in linears for p in w.parts):
        return {}
    prefix, tensors = _renamed(stored, program)
    table = tensors.get(f"{prefix}{program.embedding.parts[0].module}.weight")
    heads = {f"{HEAD}.weight", *(name for name in stored if name.endswith(f".{HEAD}.weight"))}
    return {head: name for head in sorted(heads) for name in stored if stored[name] is table}


def _renamed(stored: dict[str, Stored], program: Program) -> tuple[str, dict[str, Stored]]:
    """The prefix that the program's names lie under, and the tensors by those names."""
    names = {name: name for name in stored}
    if program.pooling and "embed_tokens.weight" in stored:  # a decoder saved without its head
        names = {name: f"model.{name}" for name in stored}
    for stored_as, wanted_as in program.renames:
        names = {old: new.replace(stored_as, wanted_as) for old, new in names.items()}
    present = (p for p in program.prefixes if any(name.startswith(p) for name in names.values()))
    prefix = next(present, "")
    owners: dict[str, str] = {}
    for old, new in names.items():
        # A wrapper may keep the head and the prediction layers beside the model that it wraps.
        beside = new.startswith((f"{HEAD}.", "mtp.", "score."))
        other = owners.setdefault(prefix + new if beside else new, old)
        if other != old:
            raise _doubled(other, old)
    return prefix, {new: stored[old] for new, old in owners.items()}


def _doubled(first: str, second: str) -> StartError:
    return StartError(f"The tensors {first} and {second} stand for the same one; delete one.")


def _equal(first: Stored, second: Stored, dtype: np.dtype[Any]) -> bool:
    """Bit for bit; or, for floats of two types, once both are rounded to `dtype`."""
    types = {first.type, second.type}
    comparable = types <= set(FLOATS) or (len(types) == 1 and first.type in TYPES)
    if first.shape != second.shape or not comparable:
        return False
    pair = [np.ascontiguousarray(tensor.read()).reshape(-1) for tensor in (first, second)]
    for start in range(0, len(pair[0]), STRIP_VALUES):
        strips = [values[start : start + STRIP_VALUES] for values in pair]
        if len(types) > 1:
            with np.errstate(over="ignore"):
                strips = [convert(strip, dtype) for strip in strips]
        if strips[0].tobytes() != strips[1].tobytes():
            return False
    return True


def _is_borrowed(weight: Parameter) -> bool:
    return isinstance(weight, Weight) and weight.borrowed
