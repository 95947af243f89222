"""What a sequence gives back: Deltas, and in each the events that its text makes.

Token ids and logprobs are the Delta's, not an event's: a parser holds text back until it knows
what it is, so a token may belong to several events or to none.
"""

from msgspec import Struct, field

from ferrule.protocol.logprobs import NO_LOGPROBS, PackedLogprobs
from ferrule.protocol.messages import Finish, Update
from ferrule.protocol.request import CaptureKind, Tokens, as_tokens

ABORTED = Finish("abort", message="The request was aborted.")
SHUT_DOWN = Finish("error", message="The server is shutting down.", unavailable=True)
"""Not an abort, which clients take for a whole answer: nobody asked for this end."""


class Started(Struct):
    """A sequence's first event."""

    prompt: Tokens
    echo: str  # the prompt as text, if the client wants it back


class Text(Struct):
    text: str


class Reasoning(Struct):
    text: str


class ToolCallStart(Struct):
    index: int  # among the sequence's calls
    name: str


class ToolCallArguments(Struct):
    index: int
    text: str  # the next piece of a JSON object


class Finished(Struct):
    """A sequence's last event."""

    reason: str  # the kind of its Finish, or "tool_calls" if it stopped after complete calls
    matched: int | str | None  # the stop token or string


OutputEvent = Started | Text | Reasoning | ToolCallStart | ToolCallArguments | Finished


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
    text: str = ""  # as the model wrote it, with any markup of reasoning and calls
    # These end with the stop token, or the token that ended a stop string.
    token_ids: Tokens = field(default_factory=as_tokens)
    scores: PackedLogprobs = NO_LOGPROBS  # aligned with token_ids, if the request wants them
    prompt_scores: PackedLogprobs = NO_LOGPROBS  # all of them, in the sequence's first Delta
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    finish: Finish | None = None  # set in the sequence's last Delta
    reasoning_tokens: int = 0  # among completion_tokens
    speculation: SpeculationStats = SpeculationStats()
    events: list[OutputEvent] = []  # set by the OutputProcessor
    pooled: bytes = b""  # float32, from a model that pools
    weight_version: str = "default"
    restored: tuple[int, int] = (0, 0)  # the cached tokens from host memory, and from files
    # In the last Delta: each Capture's rows, and perhaps more than the tokens account for.
    captured: dict[CaptureKind, bytearray] = {}
