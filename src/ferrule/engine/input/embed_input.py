"""What a dialect that embeds, classifies or scores translates a body into."""

from typing import ClassVar, NamedTuple

from msgspec import Struct

from ferrule.engine.input.generate_input import Prompt


class TextPair(NamedTuple):
    query: str
    document: str


class EmbedOptions(Struct, kw_only=True):
    """What the inputs of one body share."""

    request_id: str
    prompt_name: str | None = None  # among the checkpoint's prompts, which come before a text
    instruct: str | None = None  # such a prompt's own text
    truncate_to: int | None = None  # tokens, within the model's length; None refuses what is longer
    label_token_ids: list[int] = []  # a model that generates scores these as the next token
    priority: int = 0
    cache_salts: tuple[str | None, str | None, str | None] = (None, None, None)


class EmbedInput(Struct):
    """A prompt that gives one vector. As in a GenerateInput, it is not yet checked."""

    prompt: Prompt | TextPair
    field: str  # where the body has it
    options: EmbedOptions
    lora_path: str | None = None  # this and the next are as in a GenerateInput
    adapter: str = ""
    tenant: str = ""  # from the request's key, never from its body

    # What a GenerateInput may have to wait for, and this never does.
    images: ClassVar[tuple[()]] = ()
    compiles: ClassVar[bool] = False
    constraints: ClassVar[tuple[()]] = ()
