"""Turns a model's name or path into a local folder, downloading only what serving reads."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from ferrule.core.errors import StartError
from ferrule.core.settings import Settings

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
SMALL_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")
# The first pattern that matches anything wins. Mistral's repositories hold the weights twice,
# as model-*.safetensors and as consolidated.safetensors.
WEIGHT_FILES = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.pt")


def find_model(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    only: str = "*",
) -> Path:
    """The folder `name`, or else the snapshot of the hub repository of that name.

    Files that do not match the pattern `only` are not fetched.
    """
    # Unlike Path's methods, these never raise: not for an unknown ~user, nor a locked folder.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).absolute()
    if os.path.isfile(path):  # noqa: PTH113
        raise StartError(f"{name} is a file; give the folder that holds the model's config.json.")
    if not HUB_NAME.fullmatch(name):
        raise StartError(f"There is no folder {name!r}, and that is not a hub name (owner/model).")
    return _download(name, revision, download_dir, weights, only)


def find_tokenizer(settings: Settings, model_folder: Path) -> Path:
    if settings.tokenizer_path in (None, settings.model_path):
        return model_folder
    return find_model(settings.tokenizer_path, None, settings.download_dir, weights=False)


def needed_files(listing: Collection[str], weights: bool) -> list[str]:
    """The files to fetch, out of all that a repository holds."""
    root = [file for file in listing if "/" not in file]
    files = [file for file in root if any(fnmatch(file, pattern) for pattern in SMALL_FILES)]
    files += [file for file in listing if fnmatch(file, "additional_chat_templates/*.jinja")]
    for pattern in WEIGHT_FILES if weights else ():
        if any(fnmatch(file, pattern) for file in root):
            index = f"{pattern}.index.json"
            return files + [file for file in root if fnmatch(file, pattern) or fnmatch(file, index)]
    return files


def reason_of(error: Exception) -> str:
    """The client's first line, to go inside a sentence."""
    return (str(error) or type(error).__name__).splitlines()[0].rstrip(".")


def _download(name: str, revision: str | None, cache: str | None, weights: bool, only: str) -> Path:
    # Importing the client takes longer than loading a small model.
    from huggingface_hub import HfApi, snapshot_download

    cached = _cached(name, revision, cache)
    try:
        info = HfApi().model_info(name, revision=revision, timeout=5 if cached else 30)
        listing = [file.rfilename for file in info.siblings or () if fnmatch(file.rfilename, only)]
        files = needed_files(listing, weights)
        if not files:
            raise StartError(f"{name} holds no config.json or tokenizer, so it is not a model.")
        if cached and cached.name == info.sha and all((cached / file).exists() for file in files):
            return cached
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=files)
        )
    except StartError:
        raise
    except Exception as error:  # The client's errors share no base, and vary with its version.
        if cached and _usable(cached, weights):
            return cached
        raise StartError(_explain(name, revision, error)) from None


def _cached(name: str, revision: str | None, cache: str | None) -> Path | None:
    """The snapshot that an earlier download left, whole or not."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    for file in ("config.json", "tokenizer.json"):
        try:
            found = try_to_load_from_cache(name, file, cache and Path(cache).expanduser(), revision)
        except HFValidationError:
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def _usable(folder: Path, weights: bool) -> bool:
    """Whether the snapshot is worth trying. The loader names any shard that is still missing."""
    return not weights or any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _explain(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"--revision: {name} has no branch, tag or commit {revision!r}."
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a model that the hub will give you: "
            "check the spelling, or set HF_TOKEN if it is private."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {name} to {error.filename}: {error.strerror}; see --download-dir."
    return f"{name} is not a folder or in the cache, and cannot be downloaded ({reason_of(error)})."
