"""Checks that prompts and options share: that there is a tokenizer, and that ids are tokens."""

from collections.abc import Sequence

from ferrule.protocol.plan import Vocab
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest


def need_tokenizer(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    if not tokenizer:
        message = "This needs a tokenizer, and the server runs with --skip-tokenizer-init."
        raise BadRequest(message, field)
    return tokenizer


def check_token_ids(ids: Sequence[int], vocab: Vocab, field: str) -> None:
    size = vocab.config_size
    if ids and (min(ids) < 0 or max(ids) >= size):
        index = next(i for i, value in enumerate(ids) if not 0 <= value < size)
        raise not_a_token(ids[index], vocab, f"{field}[{index}]")


def not_a_token(value: object, vocab: Vocab, field: str) -> BadRequest:
    last = vocab.config_size - 1
    message = f"{value!r:.40} is not a token id of this model. Use an integer from 0 to {last}."
    return BadRequest(message, field)
