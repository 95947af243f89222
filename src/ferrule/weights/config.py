"""Reads a model's config.json."""

import json
from pathlib import Path
from typing import Any

from ferrule.core.errors import StartError
from ferrule.core.files import read_json
from ferrule.core.flags import quoted


def read_config(folder: Path, overrides: str = "{}", file: str = "config.json") -> dict[str, Any]:
    """The config's keys, under those of `overrides`, which is a JSON object."""
    if not (folder / file).is_file():
        raise StartError(f"{folder} has no {file}, so it is not a model's folder.")
    try:
        changes = json.loads(overrides)
    except (ValueError, RecursionError):
        changes = None
    if not isinstance(changes, dict):
        raise StartError(
            f"--json-model-override-args must be a JSON object, not {quoted(overrides)}."
        )
    return _flat(read_json(folder / file)) | _flat(changes)


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images keeps its text keys in an object of their own."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    return text | {key: value for key, value in config.items() if value is not None}
