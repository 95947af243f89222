"""Checks new weights in the front end, before any rank gives up the old ones. All of it blocks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ferrule.config.flags import quoted
from ferrule.config.settings import Settings
from ferrule.protocol.controls import PushedTensor, Weights
from ferrule.runner.files import ModelPrograms
from ferrule.utils.errors import StartError
from ferrule.weights.checkpoint import tied_names
from ferrule.weights.floats import Array
from ferrule.weights.hub import find_model
from ferrule.weights.identity import digest_of
from ferrule.weights.pushed import PushedFolder
from ferrule.weights.stored import FLOATS, TYPES, Stored
from ferrule.weights.tensors import list_tensors

STRIP_VALUES = 2**17  # which stay in the CPU's cache between two passes
LARGEST = {"bfloat16": 3.38e38, "float16": 65504.0, "float32": float(np.finfo(np.float32).max)}


class WeightChecks:
    """Each method gives the Weights that an update leads to, or raises StartError."""

    def __init__(self, settings: Settings, folder: Path, identity: Mapping[str, str]) -> None:
        """The arguments are those of the first worker."""
        self._settings, self._first_folder, self._identity = settings, folder, identity
        self._base: _Base | None = None

    def from_disk(self, name: str, load_format: str) -> Weights:
        folder = find_model(name, None, self._settings.download_dir)
        files = self._open(folder, load_format)
        files.digests.begin()
        network = files.network()
        if names := [name for name, value in network.items() if value != self._identity[name]]:
            raise StartError(
                f"The checkpoint in {folder} differs from the served model in {' and '.join(names)}"
                ". An update changes only values, so it needs the same config files."
            )
        for tensor, stored in list_tensors(folder, load_format).items():
            if stored.type in TYPES:
                _check_values(tensor, stored.type, stored.read(), files.target.dtype)
        contents = files.contents()
        files.digests.check_unchanged()
        return Weights(contents["the checkpoint"], contents, load_format, str(folder))

    def with_tensors(
        self, weights: Weights, tensors: Mapping[str, Stored], store: PushedFolder
    ) -> tuple[Weights, bool]:
        """Also says whether these tensors alone are the whole model."""
        base = self._base_of(weights)
        if not tensors:
            raise StartError("The update holds no tensor.")
        for name, stored in tensors.items():
            base.check_header(name, stored)
        new: dict[str, PushedTensor] = {}
        for name, stored in tensors.items():
            _check_values(name, stored.type, values := stored.read(), base.files.target.dtype)
            written = store.write(stored.type, values)
            if new.setdefault(own := base.tied.get(name, name), written) != written:
                raise StartError(f"The head is tied to {own}, but the update's two differ.")
        pushed = weights.pushed | new
        # Once all is pushed, the checkpoint's files may change or go.
        files = {} if base.is_covered_by(pushed) else weights.files
        described = {name: (one.type, one.digest) for name, one in pushed.items()}
        return replace(
            weights,
            digest=digest_of([files.get("the checkpoint"), described]),
            files=files,
            pushed_folder=str(store.path),
            pushed=pushed,
            dropped=[head for head, table in base.tied.items() if table in pushed],
        ), base.is_covered_by(new)

    def check_files(self, weights: Weights) -> None:
        """That what was not pushed can still be loaded."""
        if weights.files:
            try:
                self._base_of(weights).files.digests.check_unchanged()
            except StartError:
                self._base = None  # They may have been put back.
            self._base_of(weights).files.check_contents(weights)

    def most_bytes(self, weights: Weights) -> int:
        """Of one bucket as a safetensors file: every tensor in the widest type, and a header."""
        shapes = [stored.shape for stored in self._base_of(weights).tensors.values()]
        return 2**20 + sum(2**10 + 8 * int(np.prod(shape)) for shape in shapes)

    def _base_of(self, weights: Weights) -> "_Base":
        if weights.load_format == "dummy":
            raise StartError(
                "With --load-format dummy there is no checkpoint whose tensors could be replaced. "
                "Update from disk first."
            )
        base = self._base
        is_current = base and base.weights.folder == weights.folder
        if not (base and is_current and weights.files in ({}, base.weights.files)):
            folder = Path(weights.folder or self._first_folder)
            files = self._open(folder, weights.load_format)
            self._base = base = _Base(weights, files, list_tensors(folder, weights.load_format))
        return base

    def _open(self, folder: Path, load_format: str) -> ModelPrograms:
        return ModelPrograms(replace(self._settings, load_format=load_format), folder, False)


class _Base:
    """The checkpoint that pushed tensors stand in for."""

    def __init__(self, weights: Weights, files: ModelPrograms, stored: dict[str, Stored]) -> None:
        self.weights, self.files = weights, files
        self.tied = tied_names(stored, files.target)
        self.tensors = stored | {head: stored[table] for head, table in self.tied.items()}

    def is_covered_by(self, pushed: Mapping[str, PushedTensor]) -> bool:
        left = self.tensors.keys() - self.tied.keys() - pushed.keys()
        return not (left or self.files.target.side_folders)

    def check_header(self, name: str, new: Stored) -> None:
        if not (old := self.tensors.get(name)):
            raise StartError(f"The checkpoint has no tensor named {quoted(name)}.")
        if new.shape != old.shape:
            raise StartError(
                f"The tensor {name} has the shape {list(new.shape)}, and the checkpoint's has "
                f"{list(old.shape)}. Send whole tensors, also under tensor parallelism."
            )
        is_alike = new.type == old.type or (new.type in FLOATS and old.type in FLOATS)
        if not (is_alike and new.type in TYPES):
            raise StartError(
                f"The tensor {name} holds {new.type}, and the checkpoint's {old.type}."
            )


def _check_values(name: str, type_: str, values: Array, dtype: str) -> None:
    """`dtype` is the one in which the model holds its floats."""
    flat, is_bound = values.reshape(-1), values.size == 1 and name.endswith(("_min", "_max"))
    if is_bound and type_ in FLOATS and np.isinf(_largest(type_, flat)):
        return  # It holds nothing back.
    for start in range(0, flat.size if "float" in type_ else 0, STRIP_VALUES):
        if not np.isfinite(largest := _largest(type_, flat[start : start + STRIP_VALUES])):
            raise StartError(f"The tensor {name} holds NaN or infinity.")
        if type_ != dtype and values.ndim > 1 and largest > LARGEST[dtype]:
            raise StartError(f"The tensor {name} holds a value too large for {dtype}.")


def _largest(type_: str, values: Array) -> float:
    """The largest magnitude. The bits of floats sort as integers do, with NaN last."""
    size = values.itemsize
    positive, negative = int(values.view(f"i{size}").max()), int(values.view(f"u{size}").max())
    if type_ == "float8_e8m0fnu":  # It has no sign.
        return np.nan if negative == 0xFF else 0.0
    bits = max(positive, negative & (2 ** (8 * size - 1) - 1))
    if type_ == "float8_e4m3fn":
        return np.nan if bits == 0x7F else 0.0
    if type_ == "bfloat16":
        bits, size = bits << 16, 4
    return float(np.array(bits, f"u{size}").view(f"f{size}"))
