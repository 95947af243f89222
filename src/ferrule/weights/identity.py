"""What tells one model's files from another's, wherever they lie: digests of their content."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ferrule.utils.errors import StartError, unreadable
from ferrule.utils.files import read_optional
from ferrule.weights.digests import FileDigests
from ferrule.weights.gguf.model import is_gguf, open_gguf
from ferrule.weights.gguf.vocabulary import tokens_digest
from ferrule.weights.snapshots import OTHER_TOKENIZER_FILES

VOCABULARY_FILES = ("tokenizer.json", *OTHER_TOKENIZER_FILES)


def digest_of(value: object) -> str:
    """Of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def config_digest(folder: Path, config: Mapping[str, Any]) -> str:
    """Of every key of the config, after overrides, and of the quantization settings beside it."""
    from ferrule.weights.schemes import SIDE_FILES  # The front end starts without NumPy.

    return digest_of([config, _small_files(folder, SIDE_FILES)])


def weights_digest(paths: Iterable[Path], digests: FileDigests) -> str:
    return digest_of(sorted(digests[path] for path in paths))


def checkpoint_digest(folder: Path, config: Mapping[str, Any], load_format: str = "auto") -> str:
    """Of the config and of every byte of the weights."""
    from ferrule.weights.tensors import weight_files

    paths = weight_files(folder, load_format)
    return digest_of([config_digest(folder, config), weights_digest(paths, FileDigests(paths))])


def tokenizer_digest(folder: Path) -> str:
    """Of what decides the tokens. The chat template does not."""
    if is_gguf(folder):
        return tokens_digest(open_gguf(folder))
    config = read_optional(folder / "tokenizer_config.json")
    config.pop("chat_template", None)
    return digest_of([config, _small_files(folder, (*VOCABULARY_FILES, "special_tokens_map.json"))])


def check_tokenizer(folder: Path, digest: str) -> None:
    """Refuses a tokenizer that is no longer the one of this digest, if there is a digest."""
    if digest and tokenizer_digest(folder) != digest:
        raise _changed([f"the tokenizer in {folder}"])


def check_same(first: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Refuses a model whose identity is not the one that the server began with, if it has begun."""
    if names := [name for name in first if first[name] != now.get(name)]:
        raise _changed(names)


def _changed(names: list[str]) -> StartError:
    return StartError(
        f"Since the server started, {' and '.join(names)} changed. Put back what it began with, "
        "or restart the server to serve the new model."
    )


def _small_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        try:
            digests[name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            continue
        except OSError as error:
            raise unreadable(folder / name, error) from None
    return digests
