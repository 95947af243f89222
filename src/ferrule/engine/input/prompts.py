"""Makes tokens of each kind of prompt, and fits them to the context."""

from typing import NamedTuple

from ferrule.engine import limits
from ferrule.engine.input.generate_input import GenerateInput, Prompt
from ferrule.engine.input.image_source import ImageSource, loaded
from ferrule.engine.input.placeholders import Placeholders
from ferrule.engine.input.sampling_options import SamplingOptions
from ferrule.engine.input.tokens import check_token_ids, need_tokenizer
from ferrule.engine.service import Service
from ferrule.protocol.request import PromptImage
from ferrule.text.conversation import Conversation
from ferrule.text.infill import InfillPrompt
from ferrule.text.truncation import encode_chat, encode_enough, surely_exceeds, truncate_chat
from ferrule.utils.errors import BadRequest, ContextOverflow


class EncodedPrompt(NamedTuple):
    ids: list[int]
    images: tuple[PromptImage, ...] = ()


class PromptEncoder:
    """Any number of threads may share one."""

    def __init__(self, service: Service) -> None:
        self.service, self.settings = service, service.settings
        self.checkpoint, self.tokenizer = service.checkpoint, service.checkpoint.tokenizer

    def plain(self, value: Prompt, field: str, options: SamplingOptions) -> list[int]:
        """The tokens of a prompt that is not empty and fits the context."""
        truncate = self.settings.allow_auto_truncate
        if isinstance(value, str):
            text, tokenizer = value, need_tokenizer(self.tokenizer, field)
            if truncate:
                most, encode = self.service.plan.context_length, tokenizer.encode
                value = encode_enough(lambda n: encode(text[:n], True, field), len(text), most)
            else:
                self._check_length(text, field)
                value = tokenizer.encode(text, True, field)
        if truncate and not self._fits(value, options):
            value = value[: self._truncated_length(options)]
        return self._check_prompt(value, field)

    def with_images(
        self, value: Prompt, images: list[ImageSource], field: str, options: SamplingOptions
    ) -> EncodedPrompt:
        """The same for one that may have pictures. It is then never cut, lest one be lost."""
        if not (placeholders := self.placeholders(images, field)):
            return EncodedPrompt(self.plain(value, field, options))
        if isinstance(value, str):
            self._check_length(value, field)
            tokenizer = need_tokenizer(self.tokenizer, field)
            ids = tokenizer.encode(placeholders.in_text(value), True, field)
        else:
            ids = placeholders.in_ids(self._check_prompt(value, field))
        ids, tiles = placeholders.expand(ids)
        return EncodedPrompt(self._check_prompt(ids, field), tiles)

    def chat(self, chat: Conversation, one: GenerateInput) -> tuple[EncodedPrompt, str]:
        """The same for a chat, with its text."""
        options, field = one.sampling, one.field("prompt")
        (pieces, numbers), context = chat.render(), self.service.plan.context_length
        placeholders = self.placeholders(one.images, field)
        if self.settings.allow_auto_truncate:
            ids = encode_chat(chat.template.control, pieces, context)
            if not self._fits(ids, options, chat.extra_tokens(numbers)):
                ids, numbers = truncate_chat(chat, self._truncated_length(options), context)
                if placeholders and placeholders.lacks_some(ids, numbers):
                    raise past_context("The last turn's pictures do not fit", context, field)
        else:
            self._check_length("".join(pieces), field)
            ids = chat.template.control.encode(pieces)
        ids, tiles = placeholders.expand(ids, numbers) if placeholders else (ids, ())
        return EncodedPrompt(self._check_prompt(ids, field), tiles), "".join(pieces)

    def placeholders(self, images: list[ImageSource], field: str) -> Placeholders | None:
        if not images:
            return None
        assert self.checkpoint.image_processor
        return Placeholders(self.checkpoint.image_processor, self.tokenizer, loaded(images), field)

    def infill(self, one: GenerateInput, code: InfillPrompt) -> list[int]:
        field, form = one.field("prompt"), self.checkpoint.infill
        need_tokenizer(self.tokenizer, field)
        if not form:
            raise BadRequest(
                "The model's tokenizer has no known markers for filling in the middle. "
                "If the model has others, start the server with --completion-template.",
                code.suffix_field,
            )
        if self.settings.allow_auto_truncate:
            context = self.service.plan.context_length
            ids = encode_enough(lambda n: form.encode(code.nearest(n)), code.characters, context)
            if not self._fits(ids, one.sampling):
                ids = form.encode_nearest(code, self._truncated_length(one.sampling))
        else:
            self._check_length("".join(code.texts), field)
            ids = form.encode(code)
        return self._check_prompt(ids, field)

    def _check_length(self, text: str, field: str) -> None:
        """Refuses a text that is far too long, before it is tokenized whole."""
        context = self.service.plan.context_length
        if len(text) > context * limits.MAX_CHARACTERS_PER_TOKEN:
            raise past_context(f"The prompt has {len(text)} characters", context, field)
        if surely_exceeds(need_tokenizer(self.tokenizer, field), text, context, field):
            raise past_context(f"The prompt has more than {context} tokens", context, field)

    def _check_prompt(self, ids: list[int], field: str) -> list[int]:
        if not ids:
            raise BadRequest("The prompt has no tokens.", field)
        if len(ids) > (context := self.service.plan.context_length):
            raise past_context(f"The prompt has {len(ids)} tokens", context, field)
        # A tokenizer may know more tokens than its model.
        check_token_ids(ids, self.service.plan.vocab, field)
        return ids

    def _fits(self, ids: list[int], options: SamplingOptions, extra_tokens: int = 0) -> bool:
        """Whether the context holds the prompt, and a token after it if one is asked for."""
        room = self.service.plan.context_length - len(ids) - extra_tokens
        return room >= (0 if options.max_tokens == 0 else 1)

    def _truncated_length(self, options: SamplingOptions) -> int:
        """What a prompt that does not fit is cut to. The answer gets up to half of the context."""
        context, asked = self.service.plan.context_length, options.max_tokens
        return context - (context // 2 if asked is None else min(asked, context // 2))


def past_context(size: str, context: int, field: str) -> ContextOverflow:
    # LiteLLM and others look for these very words to know that they should shorten.
    message = f"This model's maximum context length is {context} tokens. {size}."
    return ContextOverflow(message, field)
