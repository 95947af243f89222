"""Makes tokens of each kind of prompt, and fits them to the context."""

from ferrule.engine import limits
from ferrule.engine.input.generate_input import GenerateInput, Prompt
from ferrule.engine.input.sampling_options import SamplingOptions
from ferrule.engine.input.tokens import check_token_ids, need_tokenizer
from ferrule.engine.service import Service
from ferrule.text.conversation import Conversation
from ferrule.text.infill import InfillPrompt
from ferrule.text.truncation import encode_chat, encode_enough, surely_exceeds, truncate_chat
from ferrule.utils.errors import BadRequest, ContextOverflow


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

    def chat(self, chat: Conversation, one: GenerateInput) -> tuple[list[int], str]:
        """The same for a chat, with its text."""
        options, field = one.sampling, one.field("prompt")
        pieces, context = chat.render(), self.service.plan.context_length
        if self.settings.allow_auto_truncate:
            ids = encode_chat(chat.template.control, pieces, context)
            if not self._fits(ids, options):
                ids = truncate_chat(chat, self._truncated_length(options))
        else:
            self._check_length("".join(pieces), field)
            ids = chat.template.control.encode(pieces)
        return self._check_prompt(ids, field), "".join(pieces)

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
        check_token_ids(
            ids, self.service.plan.vocab, field
        )  # a tokenizer may know more tokens than its model
        return ids

    def _fits(self, ids: list[int], options: SamplingOptions) -> bool:
        """Whether the context holds the prompt, and a token after it if one is asked for."""
        room = self.service.plan.context_length - len(ids)
        return room >= (0 if options.max_tokens == 0 else 1)

    def _truncated_length(self, options: SamplingOptions) -> int:
        """What a prompt that does not fit is cut to. The answer gets up to half of the context."""
        context, asked = self.service.plan.context_length, options.max_tokens
        return context - (context // 2 if asked is None else min(asked, context // 2))


def past_context(size: str, context: int, field: str) -> ContextOverflow:
    # LiteLLM and others look for these very words to know that they should shorten.
    message = f"This model's maximum context length is {context} tokens. {size}."
    return ContextOverflow(message, field)
