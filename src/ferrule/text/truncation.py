"""Finds prompts that are too long, and shortens them, with work that the context bounds."""

from bisect import bisect_left
from collections.abc import Callable, Sized
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from ferrule.text.control import ControlTokens, Pieces
from ferrule.text.conversation import Conversation
from ferrule.text.tokenizer import Tokenizer

Segment = TypeVar("Segment", str, list[int])
Ids = TypeVar("Ids", bound=Sized)

_CHARACTERS_PER_TOKEN = 8  # twice that of prose, so the first try mostly decides
_USUAL_BYTES_PER_TOKEN = 4
_SLICE_CHARACTERS = 16384
_CUT_TOKENS = 64  # more than a cut adds, even through the spelling of a control token


def surely_exceeds(tokenizer: Tokenizer, text: str, tokens: int, field: str) -> bool:
    """Counts a long text's tokens a slice at a time, and stops once they pass `tokens`."""
    if len(text.encode(errors="surrogatepass")) <= _USUAL_BYTES_PER_TOKEN * tokens:
        return False  # It costs no more than prose that fits, and is not worth reading twice.
    least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        part = text[start : start + _SLICE_CHARACTERS]
        part = part.strip() if tokenizer.absorbs_spaces else part
        least += len(tokenizer.encode(part, False, field)) - _CUT_TOKENS
        if least > tokens:
            return True
    return False


def encode_enough(encode: Callable[[int], Ids], characters: int, tokens: int) -> Ids:
    """All of a text's ids, or else more than `tokens`. `encode(n)` reads n of its characters."""
    size = _CHARACTERS_PER_TOKEN * (tokens + 1)
    # A cut through a word adds a few tokens, so only a clear excess proves that the text is long.
    while len(ids := encode(size)) <= tokens + tokens // 4 + 16 and size < characters:
        size *= 2
    return ids


def encode_chat(control: ControlTokens, pieces: Pieces, tokens: int) -> list[int]:
    """As `encode_enough`, for a rendered chat. A long one loses the middles of its long texts."""

    def encode(size: int) -> list[int]:
        shortened = list(pieces)
        shortened[::2] = _shorten(pieces[::2], size)
        return control.encode(shortened)

    return encode_enough(encode, sum(map(len, pieces)), tokens)


def truncate_chat(chat: Conversation, tokens: int, context: int) -> tuple[list[int], list[int]]:
    """Drops the oldest turns. If the last alone is too long, it loses the middles of its texts.

    Also gives the numbers of the pictures that are left. They count at their whole length.
    """
    control, messages = chat.template.control, chat.messages
    turns = [place for place, message in enumerate(messages) if message["role"] == "user"] or [0]

    def encode_from(turn: int) -> tuple[list[int], list[int]]:
        kept = [m for m in messages[:turn] if m["role"] in ("system", "developer")]
        pieces, numbers = replace(chat, messages=kept + messages[turn:]).render()
        return encode_chat(control, pieces, tokens), numbers

    def fits(turn: int) -> bool:
        ids, numbers = encode_from(turn)
        return len(ids) + chat.extra_tokens(numbers) <= tokens

    ids, numbers = encode_from(turns[bisect_left(turns[:-1], True, key=fits)])
    # Pictures cannot be shortened, so the text may have half of the context that they leave.
    extra = chat.extra_tokens(numbers)
    return _cut_middles(control, ids, max(tokens - extra, (context - extra) // 2, 1)), numbers


def _cut_middles(control: ControlTokens, ids: list[int], tokens: int) -> list[int]:
    """Shortens the longest texts between control tokens, so that every turn keeps its form."""
    control_ids = set(control.ids.values())
    groups = [(is_control, list(run)) for is_control, run in groupby(ids, control_ids.__contains__)]
    room = tokens - sum(len(run) for is_control, run in groups if is_control)
    texts = iter(_shorten([run for is_control, run in groups if not is_control], room))
    return [i for is_control, run in groups for i in (run if is_control else next(texts))][-tokens:]


def _shorten(segments: list[Segment], total: int) -> list[Segment]:
    """Cuts the middle out of each segment that is longer than the one length that fits `total`."""

    def too_long(length: int) -> bool:
        return sum(min(len(segment), length) for segment in segments) > total

    most = max(bisect_left(range(max(total, 0) + 1), True, key=too_long) - 1, 1)
    head, tail = most // 2, most - most // 2
    return [part if len(part) <= most else part[:head] + part[-tail:] for part in segments]
