"""Reads a folder's tokenizer files into a tokenizer of the `tokenizers` library."""

import json
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from ferrule.text import tiktoken_model, tokenizer_gguf, tokenizer_model
from ferrule.text.tokenizer_model import CONVERT
from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json, read_optional, read_text
from ferrule.weights.gguf.model import is_gguf, open_gguf
from ferrule.weights.gguf.vocabulary import tokenizer_config

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"


class _ByteLevelClass(NamedTuple):
    """What a tokenizer class of transformers knows, and vocab.json and merges.txt do not say."""

    named_tokens: dict[str, str]
    nfc: bool = False
    words: str | None = None  # the pattern that splits a text, if it is not GPT-2's


_GPT2_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END}
_BYTE_LEVEL_CLASSES = {
    "GPT2Tokenizer": _ByteLevelClass(_GPT2_TOKENS),
    "GPTNeoXTokenizer": _ByteLevelClass(_GPT2_TOKENS | {"pad_token": "<|padding|>"}, nfc=True),
    "Qwen2Tokenizer": _ByteLevelClass(
        {"unk_token": _END, "eos_token": _END, "pad_token": _END}, nfc=True, words=_QWEN_WORDS
    ),
}
_CLASS_OF_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}
# The classes that leave a text to SentencePiece, and put a start token before it by default.
_SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend", "SentencePieceBackend")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    if is_gguf(folder):
        return tokenizer_config(open_gguf(folder))
    return read_optional(folder / "tokenizer_config.json")


def load_backend(folder: Path, config: dict[str, Any]) -> Any:
    """`config` is the content of tokenizer_config.json.

    Without a tokenizer.json, it gains the named tokens that the files leave to the class.
    """
    if is_gguf(folder):
        backend, listed = tokenizer_gguf.convert(open_gguf(folder))
        _add_tokens(backend, folder, config, {}, listed)
        _add_start_token(backend, config, by_default=False)
        return backend
    if (folder / "tokenizer.json").exists():
        return _from_json(folder / "tokenizer.json")
    name = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if (folder / "tokenizer.model").exists() and not (has_merges and name in _BYTE_LEVEL_CLASSES):
        return _from_sentencepiece(folder, name, config)
    if has_merges:
        return _from_merges(folder, name, config)
    if (folder / "tiktoken.model").exists():
        return _from_tiktoken(folder, name, config)
    raise StartError(
        f"{folder} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt. Name a "
        "folder or model that has a tokenizer with --tokenizer-path, or send token ids and pass "
        "--skip-tokenizer-init."
    )


def check_embedding_rows(backend: Any, rows: int) -> None:
    """Refuse another model's tokenizer. Only added tokens may lack a row, as Gemma 3 1B's does."""
    added = backend.get_added_tokens_decoder()
    size = backend.get_vocab_size(with_added_tokens=False)
    if any(token_id not in added for token_id in range(rows, size)):
        raise StartError(
            f"The tokenizer has {size:,} tokens, and the embedding only {rows:,} rows. "
            "Name this model's own tokenizer with --tokenizer-path."
        )


def _from_json(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        backend: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no narrower type
        if (version := _format_version(text)) not in (None, "1.0"):
            raise StartError(
                f"{path} has format version {version!s:.20}, and this release reads version 1.0. "
                "Name a folder that has the tokenizer in that format with --tokenizer-path."
            ) from None
        raise StartError(f"{path} is not a valid tokenizer: {error}.") from None
    # Training scripts leave these in the file. They would cut or pad prompts in silence, or
    # split one text differently from call to call.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    return backend


def _format_version(text: str) -> object:
    try:
        return json.loads(text).get("version")
    except (ValueError, RecursionError, AttributeError):
        return None


def _from_merges(folder: Path, name: str, config: dict[str, Any]) -> Tokenizer:
    if not name:
        model = read_optional(folder / "config.json")
        usual = _CLASS_OF_MODEL_TYPE.get(str(model.get("model_type")), "none")
        name = model.get("tokenizer_class") or usual
    if not (kind := _BYTE_LEVEL_CLASSES.get(str(name).removesuffix("Fast"))):
        raise StartError(
            f"{folder} has vocab.json and merges.txt, and its tokenizer_class is {name}. These "
            f"files are read only for {', '.join(_BYTE_LEVEL_CLASSES)}. {CONVERT}"
        )
    vocab, merges = read_json(folder / "vocab.json"), _read_merges(folder / "merges.txt")
    try:
        backend = Tokenizer(models.BPE(vocab, merges))
    except Exception as error:  # the library has no narrower type
        raise StartError(
            f"vocab.json and merges.txt in {folder} are not a valid tokenizer: {error}."
        ) from None
    if kind.nfc:
        backend.normalizer = normalizers.NFC()
    prefix = bool(config.get("add_prefix_space"))
    stages: list[Any] = [pre_tokenizers.Split(Regex(kind.words), "isolated")] if kind.words else []
    stages.append(pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=not kind.words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(stages)
    backend.decoder = decoders.ByteLevel()
    _add_tokens(backend, folder, config, kind.named_tokens, _listed_tokens(folder, config))
    _add_start_token(backend, config, by_default=False)
    return backend


def _read_merges(path: Path) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        match line.strip(" \t").split(" "):
            case [""] | ["#version:", *_]:
                pass
            case [left, right]:
                merges.append((left, right))
            case _:
                raise StartError(f"Line {number} of {path} must be two tokens and a space between.")
    return merges


def _from_sentencepiece(folder: Path, name: str, config: dict[str, Any]) -> Tokenizer:
    path = folder / "tokenizer.model"
    proto = tokenizer_model.read_proto(path)
    if name not in (*_SENTENCEPIECE_CLASSES, *_GENERIC_CLASSES):
        raise StartError(
            f"{path} is for the tokenizer_class {name}, whose code may give other ids than "
            f"SentencePiece. The file is read only for {', '.join(_SENTENCEPIECE_CLASSES)}. "
            f"{CONVERT}"
        )
    listed = _listed_tokens(folder, config)
    backend = tokenizer_model.convert(proto, {i: t.content for i, t in listed.items()}, config)
    markers = tokenizer_model.marker_tokens(proto, backend)
    for token_id, token in listed.items():
        # Normalizing any other would make the space before a text a part of the token.
        marker = markers.get(token_id)
        special = token.special or bool(marker and marker.special)
        normalized = bool(marker and marker.normalized) and not special
        listed[token_id] = _with_flags(token, special=special, normalized=normalized)
    listed = markers | listed
    _add_tokens(backend, folder, config, tokenizer_model.named_tokens(proto, backend), listed)
    _add_start_token(backend, config, by_default=name in _SENTENCEPIECE_CLASSES)
    return backend


def _from_tiktoken(folder: Path, name: str, config: dict[str, Any]) -> Tokenizer:
    path = folder / "tiktoken.model"
    if name != tiktoken_model.CLASS:
        raise StartError(
            f"{path} lacks its splitting rules, and the tokenizer_class is {name or 'missing'}. "
            f"The file is read only for Kimi's {tiktoken_model.CLASS}. {CONVERT}"
        )
    backend = tiktoken_model.read_tiktoken(path)
    first = backend.get_vocab_size()
    ids = range(first, first + tiktoken_model.RESERVED_TOKENS)
    reserved = {i: AddedToken(f"<|reserved_token_{i}|>", special=True) for i in ids}
    _add_tokens(backend, folder, config, {}, reserved | _listed_tokens(folder, config))
    return backend


def configured_tokens(
    folder: Path, config: dict[str, Any], skipped: Container[int] = ()
) -> dict[int, AddedToken]:
    """The added tokens of tokenizer_config.json, by id."""
    try:
        return {
            int(i): AddedToken(v["content"], **{key: v[key] for key in _TOKEN_FLAGS if key in v})
            for i, v in (config.get("added_tokens_decoder") or {}).items()
            if int(i) not in skipped
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StartError(
            f"added_tokens_decoder in {folder / 'tokenizer_config.json'} must map token ids to "
            'objects with a "content".'
        ) from None


def _listed_tokens(folder: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    """The added tokens by id. added_tokens.json is the older place for them."""
    if "added_tokens_decoder" in config:
        return configured_tokens(folder, config)
    path = folder / "added_tokens.json"
    try:
        return {int(token_id): AddedToken(text) for text, token_id in read_optional(path).items()}
    except (TypeError, ValueError):
        raise StartError(f"{path} must map tokens to their ids.") from None


def _with_flags(token: AddedToken, **flags: bool) -> AddedToken:
    return AddedToken(token.content, **{key: getattr(token, key) for key in _TOKEN_FLAGS} | flags)


def _add_tokens(
    backend: Tokenizer,
    folder: Path,
    config: dict[str, Any],
    defaults: dict[str, str],
    listed: dict[int, AddedToken],
) -> None:
    """Add the listed tokens under their own ids, then the special ones that have only a name."""
    if "added_tokens_decoder" not in config:
        config |= read_optional(folder / "special_tokens_map.json")
    for key, text in defaults.items():
        config.setdefault(key, text)
    special = {token.content: token for token in _special_tokens(config)}
    for token_id, token in listed.items():
        if special.pop(token.content, None) and not token.special:
            listed[token_id] = _with_flags(token, special=True, normalized=False)
    backend.add_tokens([token for _, token in sorted(listed.items())])
    for token_id, token in listed.items():
        if (found := backend.token_to_id(token.content)) != token_id:
            raise StartError(
                f"{folder} lists the added token {token.content!r} with id {token_id}, but the "
                f"vocabulary and the other added tokens give it id {found}. Use tokenizer files "
                "that were saved together."
            )
    backend.add_special_tokens(list(special.values()))


def _special_tokens(config: dict[str, Any]) -> Iterable[AddedToken]:
    roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # new ids come in this order
    values = [config.get(f"{role}_token") for role in roles]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(more := config.get(key), list | dict):
            values += more.values() if isinstance(more, dict) else more
    for value in values:
        fields = value if isinstance(value, dict) else {"content": value}
        if isinstance(fields.get("content"), str):
            flags = {key: bool(fields.get(key)) for key in ("single_word", "lstrip", "rstrip")}
            yield AddedToken(fields["content"], special=True, normalized=False, **flags)


def _add_start_token(backend: Tokenizer, config: dict[str, Any], by_default: bool) -> None:
    start = config.get("bos_token")
    start = start.get("content") if isinstance(start, dict) else start
    if isinstance(start, str) and config.get("add_bos_token", by_default):
        token = {"id": "start", "ids": [backend.token_to_id(start)], "tokens": [start]}
        backend.post_processor = processors.TemplateProcessing("start $A", special_tokens=[token])
