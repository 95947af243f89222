"""Tokenizes for a model that embeds or scores, as sentence-transformers does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule.text.tokenizer import Tokenizer
from ferrule.text.truncation import encode_enough


class Encoded(NamedTuple):
    ids: list[int]
    second_segment: int = 0  # the first token of type 1, or 0


def encode_whole(tokenizer: Tokenizer, inputs: Sequence[Sequence[str]]) -> list[Encoded]:
    """Each input is one text or a pair. They get the special tokens around and between them."""
    batch = [texts[0] if len(texts) == 1 else tuple(texts) for texts in inputs]
    return [_finish(tokenizer, encoding) for encoding in tokenizer.backend.encode_batch_fast(batch)]


def encode_truncated(tokenizer: Tokenizer, texts: Sequence[str], tokens: int) -> Encoded:
    """Cuts the texts' ends, and keeps the special tokens, even if they alone pass `tokens`."""
    (empty,) = encode_whole(tokenizer, [[""] * len(texts)])
    room = max(0, tokens - len(empty.ids))
    encodings = [_encode_start(tokenizer, text, room) for text in texts]
    for encoding, length in zip(encodings, _share(list(map(len, encodings)), room), strict=True):
        encoding.truncate(length)
    return _finish(tokenizer, tokenizer.backend.post_process(*encodings))


def shorten(tokenizer: Tokenizer, texts: Sequence[str], tokens: int) -> list[str]:
    """The starts of one text or two, which have about so many tokens together."""
    encodings = [_encode_start(tokenizer, text, tokens) for text in texts]
    kept = zip(texts, encodings, _share(list(map(len, encodings)), tokens), strict=True)
    return [text[: e.offsets[count][0]] if count < len(e) else text for text, e, count in kept]


def _encode_start(tokenizer: Tokenizer, text: str, tokens: int) -> Any:
    """The whole text, or else more than `tokens` of it."""

    def encode(characters: int) -> Any:
        return tokenizer.backend.encode_batch([text[:characters]], add_special_tokens=False)[0]

    return encode_enough(encode, len(text), tokens)


def _share(lengths: list[int], room: int) -> list[int]:
    """The longer of two loses tokens first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _finish(tokenizer: Tokenizer, encoding: Any) -> Encoded:
    """Some folders ask for the start or the end token in tokenizer_config.json alone."""
    ids, types = encoding.ids, encoding.type_ids
    if (start := tokenizer.start_ids) and ids[:1] != start:
        ids, types = start + ids, [0, *types]
    end = tokenizer.named_tokens.get("eos_token") if tokenizer.config.get("add_eos_token") else None
    if end and (end_id := tokenizer.token_id(end)) is not None and ids[-1:] != [end_id]:
        ids.append(end_id)
    return Encoded(ids, types.index(1) if types and types[-1] == 1 else 0)
