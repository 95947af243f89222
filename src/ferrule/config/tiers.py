"""Brings SGLang's HiCache options to the few that decide something here."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.config.flags import dashed, quoted
from ferrule.config.settings import FLAGS
from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json

EXTRA_CONFIG = "hicache_storage_backend_extra_config"


def check_tiers(values: dict[str, Any]) -> Iterator[str]:
    """Removes the options that have no effect, and gives a line for each."""
    if values.get("enable_hierarchical_cache") and values.get("disable_radix_cache"):
        del values["enable_hierarchical_cache"]
        yield "Ignoring --enable-hierarchical-cache: --disable-radix-cache is set."
    backend = values.get("hicache_storage_backend")
    if backend and backend.lower() != "file":
        del values["hicache_storage_backend"]
        yield f"Ignoring --hicache-storage-backend {quoted(backend)}: the only one is file."
    elif backend:
        values["hicache_storage_backend"] = "file"
    for prefix, needed in (
        ("hicache_", "enable_hierarchical_cache"),
        ("hicache_storage_", "hicache_storage_backend"),
    ):
        for name in [name for name in values if name.startswith(prefix)]:
            if not values.get(needed):
                del values[name]
                yield f"Ignoring {dashed(name)}: it needs {dashed(needed)}."
    for key, value in _extra_config(values.pop(EXTRA_CONFIG, "{}")).items():
        if key == "file_storage_path":
            values.setdefault("hicache_storage_dir", FLAGS["hicache_storage_dir"].parse(value))
        else:
            yield f"Ignoring {quoted(key)} in {dashed(EXTRA_CONFIG)}: files have no such control."


def _extra_config(text: str) -> dict[str, Any]:
    if text.startswith("@"):
        return read_json(Path(os.path.expanduser(text[1:])))  # noqa: PTH111
    try:
        if isinstance(config := json.loads(text), dict):
            return config
    except (ValueError, RecursionError):
        pass
    raise StartError(f"{dashed(EXTRA_CONFIG)} takes a JSON object or @FILE, not {quoted(text)}.")
