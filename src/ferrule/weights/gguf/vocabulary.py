"""A GGUF model's tokens, and what tokenizer_config.json and generation_config.json would say."""

import hashlib
from typing import Any, NamedTuple

from ferrule.utils.errors import StartError
from ferrule.weights.gguf.header import RawArray, damaged_gguf
from ferrule.weights.gguf.model import GgufModel

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # as in SentencePiece
# The file has room for three end tokens, and most name one. llama.cpp knows the rest by sight.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|im_end|>", "<|end|>", "<eos>"),
    *("<|eot|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Unless the file says otherwise, these tokenizers put a start token before a text.
_STARTS_TEXT = ("llama", "gemma4", "llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "lfm2")


class GgufTokens(NamedTuple):
    texts: list[str]
    kinds: list[int]


def has_tokens(model: GgufModel) -> bool:
    return f"{PREFIX}tokens" in model.metadata


def read_tokens(model: GgufModel) -> GgufTokens:
    """Without those that only pad the vocabulary to the embedding's size."""
    texts, kinds = model.items(f"{PREFIX}tokens", str), model.items(f"{PREFIX}token_type", int)
    if not texts:
        raise StartError(
            f"{model.path} holds no tokenizer. Name a folder or model that has one with "
            "--tokenizer-path, or send token ids and pass --skip-tokenizer-init."
        )
    kinds = kinds or [NORMAL] * len(texts)
    if len(kinds) != len(texts) or not NORMAL <= min(kinds) <= max(kinds) <= BYTE:
        raise damaged_gguf(model.path, f"{PREFIX}token_type does not give each token a type")
    for token_id in _ids(model, len(texts), "bos", "eos").values():
        kinds[token_id] = CONTROL if kinds[token_id] in (NORMAL, UNUSED) else kinds[token_id]
    while kinds and kinds[-1] == UNUSED:
        del texts[-1], kinds[-1]
    is_byte_level = model.get(f"{PREFIX}model", "") == "gpt2"
    for token_id in [i for i, kind in enumerate(kinds) if kind != NORMAL]:
        if kinds[token_id] == UNUSED:
            kinds[token_id] = CONTROL
        elif kinds[token_id] == USER_DEFINED and not is_byte_level:
            texts[token_id] = texts[token_id].replace(" ", "\u2581")  # as before the conversion
    return GgufTokens(texts, kinds)


def tokenizer_config(model: GgufModel) -> dict[str, Any]:
    texts, kinds = read_tokens(model)
    ids = _ids(model, len(texts), "bos", "eos", "unknown", "padding")
    roles = {"unknown": "unk", "padding": "pad"}
    named = {f"{roles.get(r, r)}_token": texts[i] for r, i in ids.items() if kinds[i] != NORMAL}
    usual = any(model.get(PREFIX + key, "") in _STARTS_TEXT for key in ("model", "pre"))
    key = "tokenizer.chat_template"
    templates = {
        name.removeprefix(key).removeprefix(".") or "default": model.get(name, "")
        for name in model.metadata
        if name == key or name.startswith(f"{key}.")
    }
    return named | {
        "add_bos_token": model.get(f"{PREFIX}add_bos_token", usual),
        "chat_template": {name: source for name, source in templates.items() if source},
    }


def generation_config(model: GgufModel) -> dict[str, Any]:
    keys = {f"general.sampling.{key}": ours for key, ours in _SAMPLING.items()}
    config = {ours: model.metadata[key] for key, ours in keys.items() if key in model.metadata}
    return config | {"suppress_tokens": model.items(f"{PREFIX}suppress_tokens", int) or None}


def end_tokens(model: GgufModel) -> list[int]:
    texts, kinds = read_tokens(model) if has_tokens(model) else ([], [])
    found = {texts[i]: i for i, kind in enumerate(kinds) if kind in (CONTROL, USER_DEFINED)}
    if "<|return|>" in found:  # In gpt-oss's format, <|end|> ends one message of several.
        found.pop("<|end|>", None)
    stated = _ids(model, 2**31, "eos", "eot", "eom").values()
    return [*stated, *(found[text] for text in _END_TOKENS if text in found)]


def tokens_digest(model: GgufModel) -> str:
    """Of what decides the tokens. The chat template does not."""
    digest = hashlib.sha256()
    for key in sorted(key for key in model.metadata if key.startswith(PREFIX)):
        value = model.metadata[key]
        data = value.data if isinstance(value, RawArray) else ascii(value).encode()
        digest.update(f"{key} {len(data)} ".encode() + data)
    return digest.hexdigest()[:32]


def _ids(model: GgufModel, size: int, *roles: str) -> dict[str, int]:
    """Files say that a role has no token with an id that is out of range."""
    ids = {role: model.get(f"{PREFIX}{role}_token_id", -1) for role in roles}
    return {role: token_id for role, token_id in ids.items() if 0 <= token_id < size}
