"""What callers hand to the Service, and what they get back."""

from msgspec import Struct

from ferrule.protocol.messages import Finish, Update
from ferrule.protocol.request import Request
from ferrule.protocol.step import TokenLogprobs
from ferrule.text.parsers import ReplyFormat

SHUT_DOWN = Finish("error", message="The server is shutting down.")
"""Not an abort, which clients take for a whole answer: nobody asked for this end."""


class TextOptions(Struct, frozen=True):
    """How a sequence's tokens become text."""

    stop: tuple[str, ...] = ()
    no_stop_trim: bool = False  # keep the stop string, or the stop token's text
    skip_special_tokens: bool = True
    keep_special: frozenset[int] = frozenset()  # token ids that are written out all the same
    reasoning: ReplyFormat | None = None  # the format of a reply that may begin with reasoning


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


class SpeculationStats(Struct, frozen=True):
    """How speculation has fared."""

    steps: int = 0  # of decoding
    drafted: int = 0
    accepted: int = 0

    def after(self, update: Update) -> "SpeculationStats":
        accepted = self.accepted + len(update.tokens) - 1
        return SpeculationStats(self.steps + 1, self.drafted + update.drafted, accepted)

    @property
    def length(self) -> float:
        """Tokens a step."""
        return 1 + self.accepted / max(self.steps, 1)

    @property
    def rate(self) -> float:
        return self.accepted / max(self.drafted, 1)


class Delta(Struct):
    """What one sequence has added since its last Delta. The counts are totals so far."""

    index: int  # the sequence's place among those submitted with it
    text: str = ""
    token_ids: list[int] = []  # ends with the stop token, or the token that ended a stop string
    scores: list[TokenLogprobs] = []  # aligned with token_ids, when the request wants logprobs
    prompt_scores: list[TokenLogprobs] = []  # all of them, in the sequence's first Delta
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    finish: Finish | None = None  # set in the sequence's last Delta
    reasoning_tokens: int = 0  # among completion_tokens
    speculation: SpeculationStats = SpeculationStats()
