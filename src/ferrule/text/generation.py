"""What a checkpoint's files say about generating: its end tokens and its sampling defaults."""

import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError
from ferrule.utils.files import read_optional
from ferrule.weights.gguf import vocabulary
from ferrule.weights.gguf.model import is_gguf, open_gguf

log = logging.getLogger("ferrule")

Penalty = Annotated[float, Meta(ge=-2, le=2)]

# Keys of generation_config.json that change no output, or that `end_token_ids` reads.
_INERT = (
    *("_from_model_config", "_commit_hash", "transformers_version", "use_cache"),
    *("cache_implementation", "bos_token_id", "eos_token_id", "pad_token_id"),
)
# Keys that change nothing at these values, or when they are false, 0 or empty.
_NEUTRAL = dict.fromkeys(("num_beams", "num_return_sequences", "length_penalty", "typical_p"), 1)


class SamplingFields(Struct, kw_only=True):
    """The options that have one name in requests and in generation_config.json."""

    temperature: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None


class GenerationDefaults(SamplingFields, kw_only=True):
    suppress_tokens: list[int] = []
    stop_strings: str | list[str] = []


def end_token_ids(
    folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None
) -> frozenset[int]:
    """Every end token that the files list and the model can sample. `config` is config.json."""
    found: list[int | None] = []
    if is_gguf(folder):
        found += vocabulary.end_tokens(open_gguf(folder))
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
        # Llama 3, Llama 4 and gpt-oss end a tool call with these, which not all their files list.
        texts = (tokenizer.named_tokens.get("eos_token"), "<|eom_id|>", "<|eom|>", "<|call|>")
        found += [tokenizer.token_id(text) for text in texts if text]
    size = config.get("vocab_size", float("inf"))
    return frozenset(i for i in found if i is not None and 0 <= i < size)


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """The keys of generation_config.json that make a GenerationDefaults. Logs the others."""
    if is_gguf(folder):
        path, stated = folder, vocabulary.generation_config(open_gguf(folder))
    else:
        stated = read_optional(path := folder / "generation_config.json")
    values = {key: value for key, value in stated.items() if value is not None}
    if not path.exists():  # Then transformers takes them from config.json.
        path, known = folder / "config.json", GenerationDefaults.__struct_fields__
        values = {k: v for k, v in read_optional(path).items() if k in known and v is not None}
    defaults = {k: values.pop(k) for k in GenerationDefaults.__struct_fields__ if k in values}
    for key, value in defaults.items():
        try:
            msgspec.convert({key: value}, GenerationDefaults)
        except msgspec.ValidationError as error:
            rule = str(error).partition(" - at ")[0].replace("`", "")
            raise StartError(
                f"{key} in {path} is {value!r:.60}. {rule}. "
                "Correct it, or pass --sampling-defaults openai."
            ) from None
    if defaults.get("top_k") == 0:  # transformers' way to say "off"
        defaults["top_k"] = -1
    if unapplied := [key for key, value in values.items() if _changes_output(key, value)]:
        log.warning("Not applied from %s: %.500s.", path, ", ".join(map(ascii, unapplied)))
    return defaults


def _changes_output(key: str, value: Any) -> bool:
    if key == "do_sample":
        return not value
    return bool(value) and key not in _INERT and value != _NEUTRAL.get(key)
