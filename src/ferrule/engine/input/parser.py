"""Checks a client's prompts and options against the model, and makes Requests of them."""

import random
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct, convert, structs

from ferrule.engine import limits
from ferrule.engine.input.options import Options
from ferrule.engine.input.types import TextOptions
from ferrule.engine.service import Service
from ferrule.protocol.request import Grammar, Request, Sampling
from ferrule.text import grammar as grammars
from ferrule.text.conversation import Conversation
from ferrule.text.generation import GenerationDefaults
from ferrule.text.parsers import ModelFormats, ReplyFormat
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.truncation import encode_chat, encode_enough, truncate_chat
from ferrule.utils.errors import BadRequest

if TYPE_CHECKING:
    from ferrule.text.matcher import GrammarCompiler

Prompt = str | list[int]

# The sampler works in float32. Below this, dividing by a setting could overflow.
_LEAST_DIVISOR = 1e-6
_SUPPRESSING_BIAS = -1e30


class SamplingOptions(Struct, frozen=True):
    """Options that are checked once, however many prompts they serve."""

    options: Options
    sampling: Sampling
    stop_token_ids: frozenset[int]
    grammar: Grammar | None
    text: TextOptions


class Parser:
    """Any number of threads may share one."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.settings = service.settings
        self.checkpoint = checkpoint = service.checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.model_name = self.settings.served_model_name or self.settings.model_path
        self.formats: ModelFormats | None = None
        if self.tokenizer and checkpoint.template:
            flags = (self.settings.tool_call_parser, self.settings.reasoning_parser)
            self.formats = ModelFormats(self.tokenizer, checkpoint.template.source, *flags)
        self._seeds = random.Random(self.settings.random_seed)
        self._defaults = convert(checkpoint.sampling_defaults, GenerationDefaults)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if not self.tokenizer:
            message = "This needs a tokenizer, and the server runs with --skip-tokenizer-init."
            raise BadRequest(message, field)
        return self.tokenizer

    def check_token_ids(self, ids: Sequence[int], field: str) -> None:
        size = self.service.plan.vocab.config_size
        if ids and (min(ids) < 0 or max(ids) >= size):
            index = next(i for i, value in enumerate(ids) if not 0 <= value < size)
            raise self._not_a_token(ids[index], f"{field}[{index}]")

    def decode(self, ids: list[int], field: str, skip_special_tokens: bool) -> str:
        self.check_token_ids(ids, field)
        return self.need_tokenizer(field).decode(ids, skip_special_tokens)

    def prompt(self, value: Prompt, field: str, options: Options) -> list[int]:
        """The tokens of a prompt that is not empty and fits the context."""
        truncate = self.settings.allow_auto_truncate
        if isinstance(value, str):
            text, tokenizer = value, self.need_tokenizer(field)
            if truncate:
                value = encode_enough(
                    lambda size: tokenizer.encode(text[:size], True, field),
                    len(text),
                    self.service.plan.context_length,
                )
            else:
                self.check_length(len(text), field)
                value = tokenizer.encode(text, True, field)
        if truncate and not self.fits(value, options):
            value = value[: self.truncated_length(options)]
        return self.check_prompt(value, field)

    def chat_prompt(self, chat: Conversation, options: Options) -> tuple[list[int], str]:
        """The same for a chat, with its text."""
        pieces, context = chat.render(), self.service.plan.context_length
        if self.settings.allow_auto_truncate:
            ids = encode_chat(chat.template.control, pieces, context)
            if not self.fits(ids, options):
                ids = truncate_chat(chat, self.truncated_length(options))
        else:
            self.check_length(sum(map(len, pieces)), "messages")
            ids = chat.template.control.encode(pieces)
        return self.check_prompt(ids, "messages"), "".join(pieces)

    def check_length(self, characters: int, field: str) -> None:
        """Refuses a text that is too long to be worth tokenizing."""
        context = self.service.plan.context_length
        if characters > context * limits.MAX_CHARACTERS_PER_TOKEN:
            raise _past_context(f"The prompt has {characters} characters", context, field)

    def check_prompt(self, ids: list[int], field: str) -> list[int]:
        if not ids:
            raise BadRequest("The prompt has no tokens.", field)
        if len(ids) > (context := self.service.plan.context_length):
            raise _past_context(f"The prompt has {len(ids)} tokens", context, field)
        self.check_token_ids(ids, field)  # a tokenizer may know more tokens than its model
        return ids

    def fits(self, ids: list[int], options: Options) -> bool:
        """Whether the context holds the prompt, and a token after it if one is asked for."""
        room = self.service.plan.context_length - len(ids)
        return room >= (0 if options.output_limit()[0] == 0 else 1)

    def truncated_length(self, options: Options) -> int:
        """What a prompt that does not fit is cut to. The answer gets up to half of the context."""
        context, asked = self.service.plan.context_length, options.output_limit()[0]
        return context - (context // 2 if asked is None else min(asked, context // 2))

    def sampling_options(
        self, options: Options, reply: ReplyFormat | None = None
    ) -> SamplingOptions:
        """A chat passes the format of its `reply`, whose grammar includes that of the options."""
        self.check_token_ids(options.stop_token_ids or (), "stop_token_ids")
        stop_token_ids = frozenset(options.stop_token_ids or ())
        sampling = self._sampling(options)
        grammar = reply.grammar if reply else self.grammar(options)
        if grammar:
            field = next((constraint.field for constraint in options.constraints()), "tools")
            self._compiler.validate(grammar, field)
        if grammar or not options.ignore_eos:  # nothing but an end token can follow a whole match
            stop_token_ids |= self.checkpoint.end_tokens
        stop = _listed(options.stop)
        if any(stop):
            self.need_tokenizer("stop")
        if self.checkpoint.template and not (grammar or options.ignore_eos):
            stop += _listed(self._defaults.stop_strings) if options.stop is None else []
            stop += self.checkpoint.template.end_strings if reply else ()
        text = TextOptions(
            stop=tuple(filter(None, stop)),
            no_stop_trim=bool(options.no_stop_trim),
            skip_special_tokens=options.skip_special_tokens is not False,
            keep_special=reply.keep if reply else frozenset(),
            reasoning=reply if reply and reply.thinking != "off" else None,
        )
        return SamplingOptions(options, sampling, stop_token_ids, grammar, text)

    def request(self, sampling_options: SamplingOptions, prompt: list[int]) -> Request:
        options = sampling_options.options
        context = self.service.plan.context_length
        room = context - len(prompt)
        asked, field = options.output_limit()
        most = max(room, 1) if asked is None else asked
        least = options.min_tokens or 0
        if least > most:
            message = f"{least} is more than the {most} tokens that {field} and the context allow."
            raise BadRequest(message, options.spelling("min_tokens"))
        if most > room and not self.settings.allow_auto_truncate:
            total = f"{len(prompt)} prompt tokens and {most} new ones make {len(prompt) + most}"
            raise _past_context(total, context, field)
        seed = self._seeds.getrandbits(64) if options.seed is None else options.seed % 2**64
        return Request(
            prompt,
            max_new_tokens=min(most, room),
            min_new_tokens=min(least, room),
            sampling=structs.replace(sampling_options.sampling, seed=seed),
            stop_token_ids=sampling_options.stop_token_ids,
        )

    def _sampling(self, options: Options) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            values = (getattr(options, name), getattr(self._defaults, name), neutral)
            return next(value for value in values if value is not None)

        if options.seed is not None and not -(2**63) <= options.seed < 2**64:
            message = f"{options.seed!r:.40} does not fit in 64 bits, signed or unsigned."
            raise BadRequest(message, options.spelling("seed"))
        vocab = self.service.plan.vocab
        temperature, top_k = setting("temperature", 1.0), setting("top_k", 0)
        suppressed = (i for i in self._defaults.suppress_tokens if 0 <= i < vocab.config_size)
        biases = {self._bias_key(key): bias for key, bias in (options.logit_bias or {}).items()}
        return Sampling(
            repetition_penalty=max(setting("repetition_penalty", 1.0), _LEAST_DIVISOR),
            frequency_penalty=setting("frequency_penalty", 0.0),
            presence_penalty=setting("presence_penalty", 0.0),
            logit_bias=dict.fromkeys(suppressed, _SUPPRESSING_BIAS) | biases,
            temperature=temperature if temperature >= _LEAST_DIVISOR else 0.0,
            top_k=top_k if 0 < top_k < min(vocab.config_size, vocab.tokenizer_size) else 0,
            top_p=max(setting("top_p", 1.0), 1e-30),  # less would round to 0
            min_p=setting("min_p", 0.0),
        )

    def _bias_key(self, key: str) -> int:
        if re.fullmatch("[0-9]{1,18}", key) and int(key) < self.service.plan.vocab.config_size:
            return int(key)
        raise self._not_a_token(key, "logit_bias")

    def _not_a_token(self, value: object, field: str) -> BadRequest:
        last = self.service.plan.vocab.config_size - 1
        message = f"{value!r:.40} is not a token id of this model. Use an integer from 0 to {last}."
        return BadRequest(message, field)

    def grammar(self, options: Options) -> Grammar | None:
        """The options' own constraint, not yet checked."""
        constraints = options.constraints()
        if not constraints:
            return None
        field, kind, value = constraints[0]
        if len(constraints) > 1:
            raise BadRequest(f"This cannot be used together with {field}.", constraints[1].field)
        tokenizer = self.need_tokenizer(field)
        if kind == "json_schema":
            return grammars.from_json_schema(value, field)
        if kind == "structural_tag":
            return grammars.from_structural_tag(value, tokenizer, field)
        return (grammars.from_regex if kind == "regex" else grammars.from_ebnf)(str(value), field)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from ferrule.text.matcher import GrammarCompiler  # the front end's only use for NumPy

        size = self.service.plan.vocab.config_size
        return GrammarCompiler(self.need_tokenizer("grammar"), size, self.checkpoint.end_tokens)


def split_prompts(value: str | list[Any], field: str) -> tuple[list[tuple[Prompt, str]], bool]:
    """Each prompt in a field, with its own name; and whether the field holds a batch."""
    if isinstance(value, str) or (kinds := set(map(type, value))) <= {int}:
        return [(value, field)], False
    if int in kinds:
        raise BadRequest("A list holds either token ids or prompts, not both.", field)
    if len(value) > limits.MAX_SEQUENCES:
        message = f"A batch may have {limits.MAX_SEQUENCES} prompts, not {len(value)}."
        raise BadRequest(message, field)
    return [(prompt, f"{field}[{index}]") for index, prompt in enumerate(value)], True


def _listed(strings: str | list[str] | None) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings or ())


def _past_context(size: str, context: int, field: str) -> BadRequest:
    # Clients look for the words "maximum context length" to know that they should shorten.
    message = f"{size}, but the model's maximum context length is {context} tokens."
    return BadRequest(message, field)
