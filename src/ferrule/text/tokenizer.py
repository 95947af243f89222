"""Turns text into token ids and back, as a folder's tokenizer files say."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import tokenizers

from ferrule.text.tokenizer_files import configured_tokens, load_backend, read_tokenizer_config
from ferrule.utils.errors import BadRequest, StartError
from ferrule.utils.files import read_optional

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_OBEY_CONFIG = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")


def check_unicode(text: str, field: str | None) -> None:
    """Refuse half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"\\u{ord(text[error.start]):04x} is half of a surrogate pair."
        raise BadRequest(f"{message} Send valid Unicode.", field) from None


class Tokenizer:
    """A byte-level BPE, SentencePiece or WordPiece tokenizer. Threads may share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_tokenizer_config(folder)
        self.backend = load_backend(folder, self.config)
        self.named_tokens = _named_tokens(folder, self.config)
        """Such as {"bos_token": "<s>"}: the variables that a chat template sees."""
        self._add_configured_tokens()

        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.absorbs_spaces = any(token.lstrip or token.rstrip for token in added.values())
        """Whether some token takes in all the whitespace beside it."""
        named = {self.token_id(text) for text in self.named_tokens.values()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special or i in named)
        """What `skip_special_tokens` leaves out."""
        self.size: int = max([self._largest_plain_id(), *added]) + 1
        """One more than the largest id. A model's own vocabulary is often larger."""
        self._read_decoder()
        self.start_ids = self._configured_start()
        self.token_bytes: Callable[[int], bytes] = cache(self.spell)
        """`spell`, for ids that come again and again."""
        self.token_text: Callable[[int], str] = lru_cache(8192)(self._token_text)

    def _largest_plain_id(self) -> int:
        """Copying the vocabulary is slow, and only one with gaps in its ids needs that."""
        count: int = self.backend.get_vocab_size(with_added_tokens=False)
        if count and None not in map(self.backend.model.id_to_token, range(count)):
            return count - 1
        return max(self.backend.get_vocab(with_added_tokens=False).values(), default=0)

    def _add_configured_tokens(self) -> None:
        """Some checkpoints list tokens in tokenizer_config.json that tokenizer.json lacks."""
        known = self.backend.get_added_tokens_decoder()
        listed = configured_tokens(self.folder, self.config, skipped=known)
        tokens = [token for _, token in sorted(listed.items())]
        contents = {token.content for token in (*known.values(), *tokens)}
        tokens += [
            tokenizers.AddedToken(text, special=True, normalized=False)
            for text in self.named_tokens.values()
            if text not in contents and self.token_id(text) is not None
        ]
        if tokens:
            self.backend.add_tokens(tokens)

    def _configured_start(self) -> list[int] | None:
        """What comes before a text, if tokenizer_config.json decides that and not tokenizer.json.

        Models were trained with transformers 4, where these classes obey `add_bos_token`.
        DeepSeek's files say so nowhere else.
        """
        bos = self.named_tokens.get("bos_token")
        token_id = self.token_id(bos) if bos else None
        if token_id is None or not str(self.config.get("tokenizer_class")).startswith(_OBEY_CONFIG):
            return None
        return [] if self.config.get("add_bos_token") is False else [token_id]

    def _read_decoder(self) -> None:
        """Learn how a token spells its bytes, so that decoding can go one token at a time."""
        decoder = self.backend.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": "none"}
        self._byte_level = self._byte_fallback = False
        self._replacements: list[tuple[str, str]] = []
        self._subword_prefix = ""  # WordPiece marks the pieces that begin no word
        self.strips_first_space = False
        """SentencePiece puts a space before a text, which decoding takes off again."""
        for stage in described.get("decoders", [described]):
            match stage:
                case {"type": "ByteLevel"}:
                    self._byte_level = True
                case {"type": "ByteFallback"}:
                    self._byte_fallback = True
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                    self._replacements.append((old, " "))
                    self.strips_first_space = scheme != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                    self.strips_first_space = start == 1
                case {"type": "WordPiece", "prefix": prefix}:
                    self._subword_prefix, self.strips_first_space = prefix, True
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise StartError(
                        f"The tokenizer in {self.folder} has a decoder of type {stage['type']}. "
                        "Only byte-level BPE, SentencePiece and WordPiece tokenizers are supported."
                    )

    def encode(self, text: str, add_special_tokens: bool = True, field: str = "text") -> list[int]:
        """The ids of `text`. Pass False for a rendered chat: its template writes the start token.

        Other threads run meanwhile. `field` names the text in an error.
        """
        check_unicode(text, field)
        start = self.start_ids if add_special_tokens else []
        # The batch call releases the GIL, and the fast one leaves out offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=start is None)
        ids: list[int] = encoding.ids
        return start + ids if start else ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence, with U+FFFD for bytes that are not UTF-8."""
        skipped = self.special_ids if skip_special_tokens else ()
        data = b"".join([self.token_bytes(i) for i in token_ids if i not in skipped])
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def token_id(self, token: str) -> int | None:
        """The id of the token with this very spelling, such as "<|im_end|>"."""
        found: int | None = self.backend.token_to_id(token)
        return found

    def spell(self, token_id: int) -> bytes:
        """What the token adds to a text. An id that the tokenizer lacks adds nothing."""
        token: str | None = self.backend.id_to_token(token_id) if token_id < self.size else None
        if token is None:
            return b""
        if self._byte_level and token not in self.added_tokens:
            try:
                return bytes([_BYTE_OF_CHAR[char] for char in token])
            except KeyError:
                return token.encode()
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if prefix := self._subword_prefix:
            token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
        for old, new in self._replacements:
            token = token.replace(old, new)
        return token.encode()

    def _token_text(self, token_id: int) -> str:
        """The token as logprobs show it: with its leading space, and U+FFFD for a partial one."""
        return self.token_bytes(token_id).decode(errors="replace")


def _named_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if "added_tokens_decoder" not in config:  # the older layout
        config = config | read_optional(folder / "special_tokens_map.json")
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config = config | extra
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
    return {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}
