"""Checks a request's options against the model: sampling, stops, logprobs and constraints."""

import re
from typing import Any

from msgspec import Struct, convert

from ferrule.engine.input.generate_input import ChatPrompt, GenerateInput
from ferrule.engine.input.sampling_options import Constraint
from ferrule.engine.input.tokens import check_token_ids, need_tokenizer, not_a_token
from ferrule.engine.sequence import TextOptions
from ferrule.engine.service import Service
from ferrule.protocol.request import MAX_TOP_LOGPROBS, Grammar, Logprobs, Sampling
from ferrule.text import grammar as grammars
from ferrule.text.generation import GenerationDefaults
from ferrule.text.infill import InfillPrompt
from ferrule.text.parsers import ReplyFormat
from ferrule.text.stop import compile_stop_regex
from ferrule.utils.errors import BadRequest

# The sampler works in float32. Below this, dividing by a setting could overflow.
_LEAST_DIVISOR = 1e-6
_SUPPRESSING_BIAS = -1e30


class CheckedOptions(Struct, frozen=True):
    """Options that are checked once, however many prompts they serve."""

    sampling: Sampling
    stop_token_ids: frozenset[int]
    grammar: Grammar | None
    text: TextOptions


class OptionChecker:
    """Any number of threads may share one."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.checkpoint, self.tokenizer = service.checkpoint, service.checkpoint.tokenizer
        self._defaults = convert(self.checkpoint.sampling_defaults, GenerationDefaults)

    def check(self, one: GenerateInput, reply: ReplyFormat | None = None) -> CheckedOptions:
        """A chat passes the format of its `reply`, whose grammar includes that of the options."""
        options = one.sampling
        check_token_ids(options.stop_token_ids or (), self.service.plan.vocab, "stop_token_ids")
        stop_token_ids = frozenset(options.stop_token_ids or ())
        sampling = self._sampling(one)
        grammar = reply.grammar if reply else self.grammar(one.constraints)
        if grammar or not options.ignore_eos:  # nothing but an end token can follow a whole match
            stop_token_ids |= self.checkpoint.end_tokens
        infill = self.checkpoint.infill if isinstance(one.prompt, InfillPrompt) else None
        if infill and not options.ignore_eos:
            stop_token_ids |= infill.end_tokens
        stop = _listed(options.stop)
        if any(stop):
            need_tokenizer(self.tokenizer, one.field("stop"))
        if self.checkpoint.template and not (grammar or options.ignore_eos):
            stop += _listed(self._defaults.stop_strings) if options.stop is None else []
            stop += self.checkpoint.template.end_strings if reply else ()
        if patterns := list(filter(None, _listed(options.stop_regex))):
            need_tokenizer(self.tokenizer, one.field("stop_regex"))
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
        return CheckedOptions(sampling, stop_token_ids, grammar, text)

    def logprobs(self, one: GenerateInput, length: int) -> Logprobs | None:
        ids, start = one.logprob_token_ids, one.logprob_start
        if len(ids) > MAX_TOP_LOGPROBS:
            message = f"At most {MAX_TOP_LOGPROBS} tokens can be scored, not {len(ids)}."
            raise BadRequest(message, one.field("logprob_token_ids"))
        check_token_ids(ids, self.service.plan.vocab, one.field("logprob_token_ids"))
        if start > length:
            message = f"{start} is past the end of the prompt, which has {length} tokens."
            raise BadRequest(message, one.field("logprob_start"))
        if not one.return_logprobs:
            return None
        # The token at `start` is listed without a logprob, wherever it is.
        prompt_start = start + 1 if 0 <= start < length - 1 else None
        original = self.service.settings.return_original_logprob
        return Logprobs(one.top_logprobs, tuple(ids), prompt_start, original)

    def _tokens_in(self, stop: list[str]) -> frozenset[int]:
        """The added tokens that stop strings spell. Left out of the text, they could not match."""
        text = "\0".join(stop)
        added = self.tokenizer.added_tokens if self.tokenizer and text else {}
        return frozenset(token_id for token, token_id in added.items() if token in text)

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
        raise not_a_token(key, self.service.plan.vocab, "logit_bias")

    def grammar(self, constraints: list[Constraint]) -> Grammar | None:
        """The options' own constraint, not yet checked."""
        if not constraints:
            return None
        field, kind, value, strict = constraints[0]
        if len(constraints) > 1:
            raise BadRequest(f"This cannot be used together with {field}.", constraints[1].field)
        tokenizer = need_tokenizer(self.tokenizer, field)
        if kind == "json_schema":
            return grammars.from_json_schema(value, field, strict)
        if kind == "structural_tag":
            return grammars.from_structural_tag(value, tokenizer, field)
        return (grammars.from_regex if kind == "regex" else grammars.from_ebnf)(str(value), field)


def _listed(strings: str | list[str] | None) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings or ())
