"""A GGUF model's tensors under the names, and in the order, of the checkpoint that it came from."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ferrule.config.flags import either
from ferrule.utils.errors import StartError
from ferrule.weights.blocks import BLOCK_TYPES
from ferrule.weights.floats import Array, to_float32
from ferrule.weights.forms import Form
from ferrule.weights.gguf.architectures import LAYER_MODULES, OUTER_MODULES, architecture_of
from ferrule.weights.gguf.config import ROPE_TENSORS, config_of
from ferrule.weights.gguf.header import TensorEntry, damaged_gguf
from ferrule.weights.gguf.model import GgufModel, GgufTensor
from ferrule.weights.readers import BlockReader, Fp4, QuantReader
from ferrule.weights.stored import TYPES, Stored, map_bytes

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
MAX_TENSORS = 2**18  # once each expert has its own
_MXFP4 = Fp4(Form("e2m1", 32), "weight")
_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+)", re.ASCII)


def gguf_tensors(model: GgufModel) -> dict[str, Stored]:
    """Checks that every split is whole. Reads no weights."""
    model.check_whole()
    tensors = {}
    for name, view in _views(model).items():
        shape, kind = view.entry.shape, view.entry.type.name
        if not view.stays_quantized:
            tensors[name] = Stored(shape, FLOAT_TYPES.get(kind, "float32"), view.floats)
        elif kind == "MXFP4":
            rows, columns = shape
            tensors[name] = Stored((rows, columns // 2), "uint8", view.fp4_codes)
            tensors[f"{name}_scale"] = Stored((rows, columns // 32), "uint8", view.fp4_exponents)
        else:
            tensors[name] = Stored(shape, kind, view.rows)
    return tensors


def gguf_readers(model: GgufModel) -> dict[str, QuantReader]:
    """By the name of each module that stays quantized. A header is enough for this."""
    kinds = {name: v.entry.type.name for name, v in _views(model).items() if v.stays_quantized}
    readers = {"MXFP4": _MXFP4} | {name: BlockReader.of(name) for name in BLOCK_TYPES}
    return {name.removesuffix(".weight"): readers[kind] for name, kind in kinds.items()}


def expansion_note(model: GgufModel, memory_bytes: Callable[[], int]) -> str | None:
    """What the types that have no kernels cost, if the model has any."""
    entries = [tensor.entry for tensor in model.tensors.values()]
    kinds = {entry.type.name for entry in entries} - {*FLOAT_TYPES, *BLOCK_TYPES, "MXFP4"}
    if not kinds:
        return None
    held, stored = memory_bytes(), sum(entry.size for entry in entries)
    return (
        f"Ferrule has no kernels for {either(tuple(sorted(kinds)))}, and expands such tensors at "
        f"load. The weights take {held / 1e6:,.1f} MB in memory and {stored / 1e6:,.1f} MB "
        "in the file. Q8_0, Q4_0 and the K-quants, such as Q4_K_M, keep their size and are faster."
    )


@dataclass(frozen=True)
class _View:
    """Consecutive rows of a stored tensor, and how to undo what the converter did to them."""

    tensor: GgufTensor
    paired_heads: int = 0
    norm_offset: float = 0.0

    @property
    def entry(self) -> TensorEntry:
        return self.tensor.entry

    @property
    def stays_quantized(self) -> bool:
        return len(self.entry.shape) == 2 and self.entry.type.name in (*BLOCK_TYPES, "MXFP4")

    def rows(self) -> NDArray[np.uint8]:
        data = map_bytes(self.tensor.path, self.tensor.begin, self.entry.size)
        if self.paired_heads:  # A head's rows j and j + half were stored as 2j and 2j + 1.
            pairs = self.entry.shape[0] // self.paired_heads // 2
            data = data.reshape(self.paired_heads, pairs, 2, -1).swapaxes(1, 2)
        return data.reshape(*self.entry.shape[:-1], -1)

    def floats(self) -> Array:
        kind = FLOAT_TYPES.get(self.entry.type.name)
        values = self.rows().view(TYPES[kind]) if kind else self._dequantized()
        return to_float32(values) - np.float32(self.norm_offset) if self.norm_offset else values

    def fp4_exponents(self) -> Array:
        return self._fp4_blocks()[:, :, 0]

    def fp4_codes(self) -> Array:
        """A block's byte j holds its values j and j + 16, and ours hold neighbours."""
        stored = self._fp4_blocks()[:, :, 1:]
        even, odd = stored[:, :, 0::2].copy(), stored[:, :, 1::2].copy()
        codes = even & 15 | odd << 4, even >> 4 | odd & 0xF0
        return np.concatenate(codes, -1).reshape(len(stored), -1)

    def _fp4_blocks(self) -> NDArray[np.uint8]:
        return self.rows().reshape(self.entry.shape[0], -1, self.entry.type.block_bytes)

    def _dequantized(self) -> Array:
        import gguf  # Only these types wait for its import.

        with np.errstate(all="ignore"):
            values: Array = gguf.dequantize(
                self.rows(), gguf.GGMLQuantizationType[self.entry.type.name]
            )
        if not np.isfinite(values).all():
            raise damaged_gguf(self.tensor.path, "a scale is NaN or infinite")
        return values


def _views(model: GgufModel) -> dict[str, _View]:
    (name, architecture), config = architecture_of(model), config_of(model)
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    layer_modules, views = LAYER_MODULES | architecture.modules, dict[str, _View]()
    for stored, tensor in model.tensors.items():
        if stored in ROPE_TENSORS:
            continue
        layer = _LAYER.fullmatch(stored)
        modules, own = (layer_modules, layer[2]) if layer else (OUTER_MODULES, stored)
        module, _, word = own.rpartition(".")
        if own not in modules and (module not in modules or word not in ("weight", "bias")):
            raise StartError(
                f"{model.path} holds the tensor {stored}, which Ferrule's {name} has no use for."
            )
        targets, suffix = (modules[own], "") if own in modules else (modules[module], f".{word}")
        paired = heads.get(module, 0) if architecture.paired_rope else 0
        if paired and not _has_pairs(tensor.entry, paired):
            raise damaged_gguf(model.path, f"{stored} does not fit its number of heads")
        offset = architecture.norm_offset if own.endswith("norm.weight") else 0.0
        if own == "shortconv.conv.weight" and len(tensor.entry.shape) == 2:
            # PyTorch has an axis for a channel's one input.
            channels, *taps = tensor.entry.shape
            tensor = replace(tensor, entry=tensor.entry._replace(shape=(channels, 1, *taps)))
        for target, piece in _pieces(stored, tensor, targets):
            ours = f"model.layers.{layer[1]}.{target}{suffix}" if layer else target + suffix
            if ours in views:
                raise damaged_gguf(model.path, f"two tensors stand for {ours}")
            if len(views) == MAX_TENSORS:
                raise damaged_gguf(model.path, f"its experts have over {MAX_TENSORS:,} tensors")
            views[ours] = _View(piece, paired, offset)
    return views


def _has_pairs(entry: TensorEntry, heads: object) -> bool:
    rows_are_bytes = len(entry.shape) > 1 or entry.type.block == 1
    return type(heads) is int and heads > 0 and entry.shape[0] % (2 * heads) == 0 and rows_are_bytes


def _pieces(
    name: str, tensor: GgufTensor, targets: str | tuple[str, ...]
) -> Iterator[tuple[str, GgufTensor]]:
    """Each expert of a stack, and each part of its rows, as a tensor of its own."""
    targets, shape = (targets,) if isinstance(targets, str) else targets, tensor.entry.shape
    if "{}" not in targets[0]:
        yield targets[0], tensor
        return
    if len(shape) < 2 or shape[1] % len(targets):
        raise damaged_gguf(tensor.path, f"{name} is no stack of experts")
    entry = tensor.entry._replace(shape=(shape[1] // len(targets), *shape[2:]))
    if entry.shape[-1] % entry.type.block:
        raise damaged_gguf(tensor.path, f"{name} cannot be cut between its blocks")
    for number in range(shape[0] * len(targets)):
        expert, part = divmod(number, len(targets))
        piece = replace(tensor, entry=entry, begin=tensor.begin + number * entry.size)
        yield targets[part].format(expert), piece
