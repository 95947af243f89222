"""Checks GenerateInputs against the model and the limits, and makes Requests of them."""

import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec import Struct, convert, structs

from ferrule.engine import limits
from ferrule.engine.input.chat import callable_tools, conversation_of
from ferrule.engine.input.generate_input import ChatPrompt, GenerateInput, Prompt, ToolSpec
from ferrule.engine.input.routing import bootstrap_of, dp_rank_of
from ferrule.engine.input.sampling_options import Constraint, SamplingOptions
from ferrule.engine.sequence import SequenceInput, TextOptions, call_ids
from ferrule.engine.service import Service
from ferrule.protocol.request import (
    MAX_TOP_LOGPROBS,
    CacheKey,
    Grammar,
    Logprobs,
    Request,
    Sampling,
    as_tokens,
)
from ferrule.text import grammar as grammars
from ferrule.text.checker import GrammarChecker
from ferrule.text.conversation import Conversation
from ferrule.text.generation import GenerationDefaults
from ferrule.text.infill import InfillPrompt
from ferrule.text.parsers import ModelFormats, ReplyFormat
from ferrule.text.stop import compile_stop_regex
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.truncation import encode_chat, encode_enough, surely_exceeds, truncate_chat
from ferrule.utils.errors import BadRequest, ContextOverflow

# The sampler works in float32. Below this, dividing by a setting could overflow.
_LEAST_DIVISOR = 1e-6
_SUPPRESSING_BIAS = -1e30


class _CheckedOptions(Struct, frozen=True):
    """Options that are checked once, however many prompts they serve."""

    sampling: Sampling
    stop_token_ids: frozenset[int]
    grammar: Grammar | None
    text: TextOptions


class _Totals:
    """What the sequences of one body come to, against the limits."""

    def __init__(self) -> None:
        self._sequences = self._input_items = self._token_rules = self._logprobs = 0

    def add(self, request: Request, n: int) -> None:
        prompt, logprobs = request.prompt, request.logprobs
        self._sequences += n
        # A sequence that has begun has its own copy of these, and its own logprobs.
        grammar = request.grammar.source if request.grammar else ""
        self._input_items += n * (len(prompt) + len(grammar))
        self._token_rules += n * (len(request.sampling.logit_bias) + len(request.stop_token_ids))
        if logprobs:
            positions = len(prompt) - (logprobs.prompt_start or len(prompt))
            positions += min(request.max_new_tokens, limits.USUAL_OUTPUT_TOKENS)
            self._logprobs += n * positions * (1 + logprobs.top + len(logprobs.token_ids))
        for total, limit, what in (
            (self._sequences, limits.MAX_SEQUENCES, "sequences"),
            (self._input_items, limits.MAX_INPUT_ITEMS, "tokens and grammar characters"),
            (self._token_rules, limits.MAX_TOKEN_RULES, "biases and stop tokens"),
            (self._logprobs, limits.MAX_LOGPROBS, "logprobs"),
        ):
            if total > limit:
                raise BadRequest(
                    f"With n = {n}, the request comes to more than {limit} {what}. Split it up."
                )


class InputProcessor:
    """Any number of threads may share one."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.settings = service.settings
        self.checkpoint = checkpoint = service.checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.token_text: Callable[[int], str] = (
            self.tokenizer.token_text if self.tokenizer else "token_id:{}".format
        )
        self.model_name = self.settings.served_model_name or self.settings.model_path
        self.formats: ModelFormats | None = None
        if self.tokenizer and checkpoint.template:
            template, settings = checkpoint.template, self.settings
            self.formats = ModelFormats(
                self.tokenizer,
                template.source,
                settings.tool_call_parser,
                settings.reasoning_parser,
                partial(template.probe, settings.default_chat_template_kwargs),
                [*map(self.tokenizer.token_text, checkpoint.end_tokens), *template.end_strings],
            )
        self._seeds = random.Random(self.settings.random_seed)
        self._defaults = convert(checkpoint.sampling_defaults, GenerationDefaults)

    def process(self, inputs: list[GenerateInput], streams: bool) -> list[SequenceInput]:
        """One body's sequences: `n` an input, with grammars unchecked. Raises BadRequest."""
        distinct = {id(one.sampling): one for one in inputs}
        if len({repr(one.constraints) for one in distinct.values()}) > limits.MAX_GRAMMARS:
            message = f"A batch may have {limits.MAX_GRAMMARS} different grammars."
            raise BadRequest(message, inputs[0].field("sampling"))
        plain = {k: one for k, one in distinct.items() if not isinstance(one.prompt, ChatPrompt)}
        shared = {key: self._check_options(one) for key, one in plain.items()}
        seq_inputs: list[SequenceInput] = []
        totals, call_id = _Totals(), next(call_ids)
        for index, one in enumerate(inputs):
            routing = one.routing
            dp_rank = dp_rank_of(routing, len(self.service.dp_ranks)) if routing else None
            if isinstance(one.prompt, ChatPrompt):
                prompt, options = self._chat(one, one.prompt)
            elif isinstance(one.prompt, InfillPrompt):
                prompt, options = self._infill(one, one.prompt, shared[id(one.sampling)])
            else:
                prompt = self._prompt(one.prompt, one.field("prompt"), one.sampling)
                options = shared[id(one.sampling)]
            request, n = self._request(one, options, prompt, call_id), one.sampling.n or 1
            totals.add(request, n)
            first = SequenceInput(
                one.request_id,
                request,
                text=options.text,
                dp_rank=dp_rank,
                bootstrap=bootstrap_of(routing, index, self.settings) if routing else None,
                streams=streams,
                stream_interval=one.sampling.stream_interval,
                cumulative=one.cumulative,
                echo=self._echo(one, prompt, options.text) if one.echo else "",
                logprob_start=one.logprob_start,
            )
            seq_inputs += (structs.replace(first, choice=choice) for choice in range(n))
        return seq_inputs

    def conversation(self, chat: ChatPrompt, tools: list[ToolSpec]) -> Conversation:
        self.need_tokenizer("messages")
        assert self.checkpoint.template
        assert self.formats
        defaults = self.settings.default_chat_template_kwargs
        return conversation_of(chat, tools, self.checkpoint.template, self.formats, defaults)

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

    def _chat(self, one: GenerateInput, chat: ChatPrompt) -> tuple[list[int], _CheckedOptions]:
        """A chat's options depend on its prompt, which may leave the reasoning open."""
        tokenizer = self.need_tokenizer("messages")
        tools = callable_tools(chat)
        if chat.input_ids is None:
            prompt, text = self._chat_prompt(self.conversation(chat, tools), one)
        else:
            prompt = self._prompt(chat.input_ids, "input_ids", one.sampling)
            text = tokenizer.decode(prompt, skip_special_tokens=False)
        assert self.formats
        reply = self.formats.reply_format(
            text,
            tools={tool.name: tool.parameters for tool in tools},
            strict={tool.name for tool in tools if tool.strict},
            forced=chat.tool_choice == "required",
            parallel=chat.parallel_tool_calls and chat.required_tool is None,
            grammar=self._grammar(one.constraints),
            continued=chat.messages[-1]["content"] if chat.continue_final_message else None,
            separate_reasoning=chat.separate_reasoning,
        )
        return prompt, self._check_options(one, reply)

    def _infill(
        self, one: GenerateInput, code: InfillPrompt, options: _CheckedOptions
    ) -> tuple[list[int], _CheckedOptions]:
        field, form = one.field("prompt"), self.checkpoint.infill
        self.need_tokenizer(field)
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
        if not one.sampling.ignore_eos:
            ends = options.stop_token_ids | form.end_tokens
            options = structs.replace(options, stop_token_ids=ends)
        return self._check_prompt(ids, field), options

    def _echo(self, one: GenerateInput, prompt: list[int], text: TextOptions) -> str:
        if isinstance(one.prompt, str) and one.prompt and not self.settings.allow_auto_truncate:
            return one.prompt
        return self.decode(prompt, "echo", text.skip_special_tokens)

    def _logprobs(self, one: GenerateInput, length: int) -> Logprobs | None:
        ids, start = one.logprob_token_ids, one.logprob_start
        if len(ids) > MAX_TOP_LOGPROBS:
            message = f"At most {MAX_TOP_LOGPROBS} tokens can be scored, not {len(ids)}."
            raise BadRequest(message, one.field("logprob_token_ids"))
        self.check_token_ids(ids, one.field("logprob_token_ids"))
        if start > length:
            message = f"{start} is past the end of the prompt, which has {length} tokens."
            raise BadRequest(message, one.field("logprob_start"))
        if not one.return_logprobs:
            return None
        # The token at `start` is listed without a logprob, wherever it is.
        prompt_start = start + 1 if 0 <= start < length - 1 else None
        return Logprobs(one.top_logprobs, tuple(ids), prompt_start)

    def _prompt(self, value: Prompt, field: str, options: SamplingOptions) -> list[int]:
        """The tokens of a prompt that is not empty and fits the context."""
        truncate = self.settings.allow_auto_truncate
        if isinstance(value, str):
            text, tokenizer = value, self.need_tokenizer(field)
            if truncate:
                most, encode = self.service.plan.context_length, tokenizer.encode
                value = encode_enough(lambda n: encode(text[:n], True, field), len(text), most)
            else:
                self._check_length(text, field)
                value = tokenizer.encode(text, True, field)
        if truncate and not self._fits(value, options):
            value = value[: self._truncated_length(options)]
        return self._check_prompt(value, field)

    def _chat_prompt(self, chat: Conversation, one: GenerateInput) -> tuple[list[int], str]:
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

    def _check_length(self, text: str, field: str) -> None:
        """Refuses a text that is far too long, before it is tokenized whole."""
        context = self.service.plan.context_length
        if len(text) > context * limits.MAX_CHARACTERS_PER_TOKEN:
            raise _past_context(f"The prompt has {len(text)} characters", context, field)
        if surely_exceeds(self.need_tokenizer(field), text, context, field):
            raise _past_context(f"The prompt has more than {context} tokens", context, field)

    def _check_prompt(self, ids: list[int], field: str) -> list[int]:
        if not ids:
            raise BadRequest("The prompt has no tokens.", field)
        if len(ids) > (context := self.service.plan.context_length):
            raise _past_context(f"The prompt has {len(ids)} tokens", context, field)
        self.check_token_ids(ids, field)  # a tokenizer may know more tokens than its model
        return ids

    def _fits(self, ids: list[int], options: SamplingOptions) -> bool:
        """Whether the context holds the prompt, and a token after it if one is asked for."""
        room = self.service.plan.context_length - len(ids)
        return room >= (0 if options.max_tokens == 0 else 1)

    def _truncated_length(self, options: SamplingOptions) -> int:
        """What a prompt that does not fit is cut to. The answer gets up to half of the context."""
        context, asked = self.service.plan.context_length, options.max_tokens
        return context - (context // 2 if asked is None else min(asked, context // 2))

    def _check_options(
        self, one: GenerateInput, reply: ReplyFormat | None = None
    ) -> _CheckedOptions:
        """A chat passes the format of its `reply`, whose grammar includes that of the options."""
        options = one.sampling
        self.check_token_ids(options.stop_token_ids or (), "stop_token_ids")
        stop_token_ids = frozenset(options.stop_token_ids or ())
        sampling = self._sampling(one)
        grammar = reply.grammar if reply else self._grammar(one.constraints)
        if grammar or not options.ignore_eos:  # nothing but an end token can follow a whole match
            stop_token_ids |= self.checkpoint.end_tokens
        stop = _listed(options.stop)
        if any(stop):
            self.need_tokenizer(one.field("stop"))
        if self.checkpoint.template and not (grammar or options.ignore_eos):
            stop += _listed(self._defaults.stop_strings) if options.stop is None else []
            stop += self.checkpoint.template.end_strings if reply else ()
        if patterns := list(filter(None, _listed(options.stop_regex))):
            self.need_tokenizer(one.field("stop_regex"))
        chat = one.prompt if isinstance(one.prompt, ChatPrompt) else None
        new_turn = chat and chat.add_generation_prompt and not chat.continue_final_message
        text = TextOptions(
            stop=tuple(filter(None, stop)),
            stop_regex=compile_stop_regex(patterns, one.field("stop_regex")) if patterns else (),
            time_limit_s=one.time_limit_s,
            no_stop_trim=bool(options.no_stop_trim or options.include_stop_str_in_output),
            starts_text=bool(new_turn and not one.constraints),  # A grammar may ask for the space.
            skip_special_tokens=options.skip_special_tokens is not False,
            keep_special=self._tokens_in(stop) | (reply.keep if reply else frozenset()),
            reply=reply,
            stream_reasoning=not isinstance(one.prompt, ChatPrompt) or one.prompt.stream_reasoning,
        )
        return _CheckedOptions(sampling, stop_token_ids, grammar, text)

    def _tokens_in(self, stop: list[str]) -> frozenset[int]:
        """The added tokens that stop strings spell. Left out of the text, they could not match."""
        text = "\0".join(stop)
        added = self.tokenizer.added_tokens if self.tokenizer and text else {}
        return frozenset(token_id for token, token_id in added.items() if token in text)

    def _request(
        self, one: GenerateInput, checked: _CheckedOptions, prompt: list[int], call_id: int
    ) -> Request:
        options, logprobs = one.sampling, self._logprobs(one, len(prompt))
        context = self.service.plan.context_length
        room = context - len(prompt)
        asked, field = options.max_tokens, one.field("max_tokens")
        most = max(room, 1) if asked is None else asked
        least = options.min_tokens or 0
        if least > most:
            message = f"{least} is more than the {most} tokens that {field} and the context allow."
            raise BadRequest(message, one.field("min_tokens"))
        may_lower = self.settings.allow_auto_truncate or (one.lowers_max_tokens and room > 0)
        if most > room and not may_lower:
            total = f"{len(prompt)} prompt tokens and {most} new ones make {len(prompt) + most}"
            raise _past_context(total, context, field)
        seed = self._seeds.getrandbits(64) if options.seed is None else options.seed % 2**64
        salts = [salt or "" for salt in one.cache_salts]
        return Request(
            as_tokens(prompt),
            max_new_tokens=min(most, room),
            min_new_tokens=min(least, room),
            sampling=structs.replace(checked.sampling, seed=seed),
            stop_token_ids=checked.stop_token_ids,
            logprobs=logprobs,
            grammar=checked.grammar,
            priority=one.priority,
            call_id=call_id,
            cache_key=CacheKey(repr(salts) if any(salts) else "", one.tenant),
        )

    def _sampling(self, one: GenerateInput) -> Sampling:
        options = one.sampling

        def setting(name: str, neutral: float) -> Any:
            values = (getattr(options, name), getattr(self._defaults, name), neutral)
            return next(value for value in values if value is not None)

        if options.seed is not None and not -(2**63) <= options.seed < 2**64:
            message = f"{options.seed!r:.40} does not fit in 64 bits, signed or unsigned."
            raise BadRequest(message, one.field("seed"))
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

    def _grammar(self, constraints: list[Constraint]) -> Grammar | None:
        """The options' own constraint, not yet checked."""
        if not constraints:
            return None
        field, kind, value, strict = constraints[0]
        if len(constraints) > 1:
            raise BadRequest(f"This cannot be used together with {field}.", constraints[1].field)
        tokenizer = self.need_tokenizer(field)
        if kind == "json_schema":
            return grammars.from_json_schema(value, field, strict)
        if kind == "structural_tag":
            return grammars.from_structural_tag(value, tokenizer, field)
        return (grammars.from_regex if kind == "regex" else grammars.from_ebnf)(str(value), field)

    @cached_property
    def grammar_checker(self) -> GrammarChecker:
        size = self.service.plan.vocab.config_size
        return GrammarChecker(self.need_tokenizer("grammar"), size, self.checkpoint.end_tokens)


def _listed(strings: str | list[str] | None) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings or ())


def _past_context(size: str, context: int, field: str) -> ContextOverflow:
    # LiteLLM and others look for these very words to know that they should shorten.
    message = f"This model's maximum context length is {context} tokens. {size}."
    return ContextOverflow(message, field)
