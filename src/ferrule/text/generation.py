"""What a checkpoint's files say about generating: its end tokens and its sampling defaults."""

from pathlib import Path
from typing import Any

from ferrule.core.errors import StartError
from ferrule.text.tokenizer import Tokenizer, read_optional

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def end_token_ids(
    folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None
) -> frozenset[int]:
    """Every end token that the files list and the model can sample. `config` is config.json."""
    found: list[int | None] = []
    generation = read_optional(folder / "generation_config.json")
    for name, values in (("config.json", config), ("generation_config.json", generation)):
        listed = values.get("eos_token_id")
        ids = listed if isinstance(listed, list) else [listed]
        if any(i is not None and type(i) is not int for i in ids):
            raise StartError(
                f"eos_token_id in {folder / name} is {listed!r:.60}. "
                "It must be a token id or a list of them."
            )
        found += ids
    if tokenizer:
        # Llama 3 ends a tool call with <|eom_id|>, and some of its checkpoints do not list that.
        texts = (tokenizer.named_tokens.get("eos_token"), "<|eom_id|>")
        found += [tokenizer.token_id(text) for text in texts if text]
    size = config.get("vocab_size", float("inf"))
    return frozenset(i for i in found if i is not None and 0 <= i < size)


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """The sampling settings in generation_config.json, under the API's names."""
    path = folder / "generation_config.json"
    values = read_optional(path)
    defaults = {key: values[key] for key in _SAMPLING_KEYS if values.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float):
            raise StartError(
                f"{key} in {path} is {value!r:.60}, which is not a number. "
                "Correct it, or pass --sampling-defaults openai."
            )
    if defaults.get("top_k") == 0:  # transformers' way to say "off"
        defaults["top_k"] = -1
    return defaults
