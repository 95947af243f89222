"""Finds the sources of a model's chat templates, by name."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json, read_optional, read_text

BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
}


def from_flag(value: str) -> dict[str, str]:
    if value in BUILT_IN:
        return {"default": BUILT_IN[value]}
    path = Path(value).expanduser()
    if not path.exists():
        raise StartError(
            f"--chat-template {value} is neither a file nor a built-in template "
            f"({', '.join(BUILT_IN)}). Give a Jinja file, or leave the flag out to use the "
            "model's own template."
        )
    if path.suffix.lower() != ".json":
        return {"default": read_text(path)}
    if sources := _by_name(read_json(path).get("chat_template"), path):
        return sources
    raise StartError(f'--chat-template {value} has no "chat_template" key. Give a Jinja file.')


def from_model(tokenizer: Tokenizer) -> dict[str, str]:
    folder = tokenizer.folder
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    legacy = folder / "chat_template.json"
    return (
        {name: read_text(path) for name, path in files.items()}
        or _by_name(tokenizer.config.get("chat_template"), folder / "tokenizer_config.json")
        or _by_name(read_optional(legacy).get("chat_template"), legacy)
    )


def wrong_form(source: str) -> str | None:
    """What a text is, if it only holds a template. Jinja would print the rest into each prompt."""
    if source.startswith("version https://git-lfs"):
        return "is a Git LFS pointer. Download the file itself."
    if re.match(r"(?i)\s*<(!doctype html|html)", source):
        return "is a web page. Download the raw file."
    with suppress(ValueError, RecursionError):
        pasted = source.strip().rstrip(",").removeprefix('"chat_template":')
        if isinstance(json.loads(pasted), str | dict | list):
            return 'is quoted as JSON. Unquote it, or make it the "chat_template" of a .json file.'
    return None


def _by_name(value: Any, path: Path) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {item.get("name"): item.get("template") for item in value}
    if isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
        return value
    raise StartError(f"chat_template in {path} must be a string or a list of {{name, template}}.")
