"""Reads users' text and JSON files, however their editor saved them, and writes ours."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from ferrule.core.errors import StartError


def read_text(path: Path) -> str:
    """The file's text, in UTF-8 or marked UTF-16, without a BOM and with plain newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartError(f"{path} is not UTF-8 text (see byte {error.start}).") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object that the file holds."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}.") from None
    except (ValueError, RecursionError):
        raise StartError(f"{path} has a number too long, or nesting too deep, to read.") from None
    if not isinstance(value, dict):
        raise StartError(f"{path} must hold a JSON object.")
    return value


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Whenever the process ends, the file is either the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StartError(f"Cannot write {path}: {error.strerror}.") from None
