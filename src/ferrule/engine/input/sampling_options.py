"""The options that every generation route has, with the type and bounds of each."""

from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta

from ferrule.engine import limits
from ferrule.protocol.request import MAX_TOP_LOGPROBS
from ferrule.text.generation import SamplingFields

ConstraintKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARACTERS)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)]


class Constraint(NamedTuple):
    """A demand on the output's form, as the client wrote it."""

    field: str
    kind: ConstraintKind
    value: str | dict[str, Any]
    strict: bool = False  # a schema that cannot be enforced in full is refused


class SamplingOptions(SamplingFields, kw_only=True):
    """How to continue a prompt. Null means the default, but no limit for `max_tokens`."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_SEQUENCES)] | None = None
    seed: int | None = None  # any int64 or uint64: wider than a Meta can say
    logit_bias: dict[str, Annotated[float, Meta(ge=-1e30, le=1e30)]] | None = None
    stop: Stops | None = None
    stop_regex: Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    include_stop_str_in_output: bool | None = None  # vLLM's name for it
    stream_interval: Count | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None  # no effect with a tokenizer.json
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    def constraints(self) -> list[Constraint]:
        values = ((kind, getattr(self, kind)) for kind in get_args(ConstraintKind))
        return [Constraint(k, k, value, True) for k, value in values if value not in (None, "")]
