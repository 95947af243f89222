"""What callers hand to the Service: one SequenceInput for each sequence to generate."""

from itertools import count
from typing import Any

from msgspec import Struct

from ferrule.protocol.request import CacheKey, Request
from ferrule.text.parsers import ReplyFormat

call_ids = count(1)


def cache_key_of(cache_salts: tuple[str | None, ...], tenant: str, adapter: str) -> CacheKey:
    salts = [salt or "" for salt in cache_salts]
    return CacheKey(repr(salts) if any(salts) else "", tenant, adapter)


class TextOptions(Struct, frozen=True):
    """How a sequence's tokens become text."""

    stop: tuple[str, ...] = ()
    stop_regex: tuple[Any, ...] = ()  # from `compile_stop_regex`
    time_limit_s: float = 0  # if set, the first line to end after it ends the text
    no_stop_trim: bool = False  # keep the stop string, or the stop token's text
    skip_special_tokens: bool = True
    starts_text: bool = False  # SentencePiece's space before its first word is no part of it
    keep_special: frozenset[int] = frozenset()  # token ids that are written out all the same
    reply: ReplyFormat | None = None  # how a chat's reply marks reasoning and tool calls
    stream_reasoning: bool = True  # if not, the reasoning comes in one piece when it ends


class Bootstrap(Struct, frozen=True):
    """Where a router has sent the prompt, and the number by which both servers know it."""

    host: str
    port: int
    room: int


class SequenceInput(Struct, frozen=True):
    """One sequence to generate. The `n` choices of a request share its id and its Request."""

    request_id: str
    request: Request
    choice: int = 0
    text: TextOptions = TextOptions()
    dp_rank: int | None = None  # if the client chose one
    bootstrap: Bootstrap | None = None
    streams: bool = False
    stream_interval: int | None = None  # in place of the server's
    cumulative: bool = False  # each chunk of its stream repeats all the output so far
    echo: str = ""  # the prompt as text, if the client wants it back
    logprob_start: int = -1  # as in GenerateInput
    held_bytes: int = 0  # what the dialect keeps for the whole call, noted in its first sequence

    @property
    def tenant(self) -> str:
        return self.request.cache_key.tenant

    @property
    def request_key(self) -> tuple[str, str]:
        """What names a request in the whole server: each tenant has its own ids."""
        return self.tenant, self.request_id
