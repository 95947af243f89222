"""/tokenize and /detokenize, in and out."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ferrule.api.chat_body import ChatBody, Message, Tool
from ferrule.core.errors import BadRequest
from ferrule.frontend import limits
from ferrule.frontend.call import Json
from ferrule.frontend.options import Name
from ferrule.frontend.parser import Parser, split_prompts


class TokenizeBody(Struct):
    model: Name | None = None
    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None
    model: Name | None = None


def tokenize(parser: Parser, body: TokenizeBody) -> Json:
    if body.messages and body.prompt is None:
        chat = ChatBody(
            messages=body.messages,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
        )
        field, texts, add_special = "messages", [chat.render(parser, body.tools or [])], False
    elif body.prompt is not None and not body.messages:
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        field, add_special = "prompt", body.add_special_tokens is not False
    else:
        raise BadRequest("Give either prompt or messages.", "prompt")
    # Clients count tokens to learn whether a text fits, so it may be longer than the context.
    context = parser.service.plan.context_length
    most = max(limits.MAX_TOKENIZE_LENGTH, context * limits.MAX_CHARACTERS_PER_TOKEN)
    if sum(map(len, texts)) > most or len(texts) > limits.MAX_SEQUENCES:
        message = f"The limits are {most} characters and {limits.MAX_SEQUENCES} texts."
        raise BadRequest(message, field)
    tokens = [parser.need_tokenizer(field).encode(text, add_special, field) for text in texts]
    counts = [len(ids) for ids in tokens]
    if isinstance(body.prompt, list):
        return {"tokens": tokens, "count": counts, "max_model_len": context}
    return {"tokens": tokens[0], "count": counts[0], "max_model_len": context}


def detokenize(parser: Parser, body: DetokenizeBody) -> Json:
    lists, is_batch = split_prompts(body.tokens, "tokens")
    most = max(limits.MAX_TOKENIZE_LENGTH, parser.service.plan.context_length)
    if sum(len(ids) for ids, _ in lists) > most:
        raise BadRequest(f"The limit is {most} tokens.", "tokens")
    skip = body.skip_special_tokens is not False
    texts = [parser.decode(list(map(int, ids)), field, skip) for ids, field in lists]
    return {"text": texts if is_batch else texts[0]}
