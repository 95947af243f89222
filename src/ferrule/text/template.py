"""Renders conversations with a model's chat template, as transformers does."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

from ferrule.text.control import ControlTokens, Pieces, map_strings, new_marker
from ferrule.text.image_parts import Messages, in_parts
from ferrule.text.parsers.named import REPLY_MARKUP
from ferrule.text.template_files import BUILT_IN, from_flag, from_model, wrong_form
from ferrule.text.tokenizer import Tokenizer, check_unicode
from ferrule.utils.errors import BadRequest, StartError

if TYPE_CHECKING:
    import jinja2

_RESERVED = ("messages", "tools", "add_generation_prompt")
_END_MARK = "FERRULE_FINAL_MESSAGE_ENDS_HERE"
_TRUSTED_ROLES = ("system", "developer", "assistant")


class ChatTemplate:
    """A model's chat templates by name. Any number of threads may render at once."""

    def __init__(
        self, tokenizer: Tokenizer, override: str | None = None, default_kwargs: str = "{}"
    ) -> None:
        """The values of --chat-template (a file or a built-in name) and of its default kwargs."""
        self._tokenizer = tokenizer
        self._variables = {"documents": None, **tokenizer.named_tokens}
        self._sources = from_flag(override) if override else from_model(tokenizer)
        self._compiled: dict[str, jinja2.Template] = {}
        self.end_tokens: frozenset[int] = frozenset()
        """The token that ends a turn in an override. The model's files know only their own."""
        self.end_strings: tuple[str, ...] = ()
        """The same for a built-in template, if the tokenizer has no token for it."""
        if override:  # A model's own template waits for a chat: completions work without it.
            after_answer = _probe(override, self._sources, self._variables, default_kwargs)
            ending = self.control.split(after_answer, new_marker())
            if len(ending) > 1 and not ending[0].strip():
                self.end_tokens = frozenset([self.control.ids[ending[1]]])
            elif override in BUILT_IN:
                self.end_strings = (ending[0].strip(),)

    @cached_property
    def source(self) -> str:
        """The text of all the templates, from which parsers are detected. Empty if none."""
        return "\n".join(self._sources.values())

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self._tokenizer.backend, self._tokenizer.special_ids, self.source)

    def render(
        self,
        messages: Messages,
        tools: Messages | None = None,
        kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        marker: str = "",
        image_marker: str = "",
    ) -> Pieces:
        """The prompt. Only the template's own control tokens are control tokens in it.

        `marker` is the one with which the caller has already marked some of the text, and
        `image_marker` that of any pictures in it.
        """
        for name in _RESERVED:
            if kwargs and name in kwargs:
                raise BadRequest(f"{name!r} comes from the request itself.", "chat_template_kwargs")
        marker = marker or new_marker()
        given = {**(kwargs or {}), "tools": list(tools or ()) or None}

        def marked(parts: bool) -> dict[str, Any]:
            plain = partial(self.control.mark, marker=marker, keep=frozenset(), parts=parts)
            trusted = partial(plain, keep=self._reply_markup)
            chat = [
                {key: map_strings(value, plain) for key, value in _for_template(message).items()}
                for message in messages
            ]
            for message, copy in zip(messages, chat, strict=True):
                copy["role"] = message["role"]
                if message["role"] in _TRUSTED_ROLES and "content" in copy:
                    copy["content"] = map_strings(message["content"], trusted)
            if continue_final_message:
                _mark_end(chat)
            return {key: map_strings(given[key], plain) for key in given} | {"messages": chat}

        def run(variables: dict[str, Any]) -> Pieces:
            cue = add_generation_prompt and not continue_final_message
            text = self._run(variables | {"add_generation_prompt": cue}, marker, image_marker)
            return self.control.split(_cut_at_end(text) if continue_final_message else text, marker)

        # The thorough marks can change what a template does, so they decide only when the template
        # has built a control token out of a user's text.
        exact, thorough = marked(parts=False), marked(parts=True)
        pieces = run(exact)
        if thorough != exact and (safe := run(thorough))[1::2] != pieces[1::2]:
            pieces = safe
        check_unicode("".join(pieces), "messages")
        return pieces

    def encode(
        self,
        messages: Messages,
        tools: Messages | None = None,
        kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        pieces = self.render(messages, tools, kwargs, continue_final_message, add_generation_prompt)
        return self.control.encode(pieces)

    def probe(
        self,
        default_kwargs: str,
        messages: Messages,
        tools: Messages,
        kwargs: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        """The text for a conversation of our own, which needs no guarding."""
        chat = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        return self._run({**json.loads(default_kwargs), **kwargs, **chat}, new_marker())

    def left_out(
        self, messages: Messages, tools: Messages | None, kwargs: Mapping[str, Any]
    ) -> list[int]:
        """The places of the messages whose text the template skips, as many do for unknown roles.

        Templates shorten the assistant's on purpose, so those count only if some of their parallel
        calls are shown and others are not.
        """
        marker = new_marker()
        chat = [_for_template(message) for message in messages]
        asked = [n for n, m in enumerate(chat) if m["role"] != "assistant" and m.get("content")]
        for place in asked:
            chat[place]["content"] = f"{marker}{place}x"
        parallel = {
            n: calls for n, m in enumerate(chat) if len(calls := m.get("tool_calls", ())) > 1
        }
        for place, calls in parallel.items():
            chat[place]["tool_calls"] = [
                call | {"function": call["function"] | {"name": f"{marker}{place}y{index}x"}}
                for index, call in enumerate(calls)
            ]
        variables = {**kwargs, "messages": chat, "tools": tools or None}
        text = self._run(variables | {"add_generation_prompt": True}, marker)
        shown = {int(place) for place in re.findall(rf"{marker}(\d+)x", text)}
        counts = Counter(int(place) for place, _ in set(re.findall(rf"{marker}(\d+)y(\d+)x", text)))
        in_part = [place for place, calls in parallel.items() if 0 < counts[place] < len(calls)]
        return [place for place in asked if place not in shown] + in_part

    @cached_property
    def _reply_markup(self) -> frozenset[str]:
        """Tokens that a reply's text holds and that start no turn, so they can come back in it."""
        special, ids = self._tokenizer.special_ids, self.control.ids
        return frozenset(
            token for token in ids if token in REPLY_MARKUP and ids[token] not in special
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates show a content only if it is a list of parts."""
        marker = new_marker()

        def shows(as_parts: bool) -> bool:
            chat = in_parts([{"role": "user", "content": marker}], "", as_parts)
            variables = {"messages": chat, "tools": None, "add_generation_prompt": True}
            with suppress(BadRequest):
                return marker in _run(self._template("default"), self._variables | variables, "")
            return False

        return not shows(as_parts=False) and shows(as_parts=True)

    def _run(self, variables: dict[str, Any], marker: str, image_marker: str = "") -> str:
        if image_marker or self._needs_parts:
            messages = in_parts(variables["messages"], image_marker, self._needs_parts)
            variables = variables | {"messages": messages}
        with_tools = variables["tools"] and "tool_use" in self._sources
        template = self._template("tool_use" if with_tools else "default")
        return _run(template, self._variables | variables, marker)

    def _template(self, name: str) -> "jinja2.Template":
        if name not in self._sources:
            raise BadRequest(
                "This model has no default chat template. Use /v1/completions, or start the "
                "server with --chat-template."
            )
        if name not in self._compiled:
            self._compiled[name] = _compile(self._sources[name])
        return self._compiled[name]


def check_override(value: str, default_kwargs: str) -> None:
    """Refuses a --chat-template as a ChatTemplate would, for a caller that has no tokenizer."""
    _probe(value, from_flag(value), {"bos_token": "", "eos_token": ""}, default_kwargs)


def _probe(flag: str, sources: dict[str, str], tokens: Mapping[str, Any], kwargs: str) -> str:
    """Checks that a question reaches the prompt, and gives the text after the answer to it."""
    question, answer = new_marker(), new_marker()
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": question}
    reply = {"role": "assistant", "content": answer}
    thought = reply | {"reasoning_content": "", "thinking": ""}
    function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
    variables = {**tokens, **json.loads(kwargs), "add_generation_prompt": False}
    try:
        templates = {name: _compile(source) for name, source in sources.items()}
        if "default" not in templates:
            raise BadRequest('None of its templates is named "default".')
        # Some templates insist on tools, on a system message or on reasoning.
        chats = [user, reply], [system, user, reply], [user, thought], [user]
        errors = []
        for chat, tools in product(chats, (None, [{"type": "function", "function": function}])):
            try:
                given = variables | {"messages": chat, "tools": tools}
                text = _run(templates["default"], given, question)
                break
            except BadRequest as error:
                errors.append(error)
        else:
            raise errors[0]
    except BadRequest as error:
        raise StartError(f"--chat-template {flag}: {error}") from None
    if question not in text:
        raise StartError(
            f"--chat-template {flag} renders {text!r:.60}, without the user's message. "
            "Give a Jinja file that prints `messages`."
        )
    return text.partition(answer)[2]


def _compile(source: str) -> "jinja2.Template":
    from ferrule.text.sandbox import compile_template

    if problem := wrong_form(source):
        raise BadRequest(f"The chat template {problem}")
    return compile_template(source)


def _run(template: "jinja2.Template", variables: dict[str, Any], marker: str) -> str:
    try:
        return template.render(variables)
    except Exception as error:  # A template is a program: odd input can raise anything.
        reason = str(error).replace(marker, "")
        message = f"the model's chat template cannot render this conversation: {reason:.300}"
        raise BadRequest(message, "messages") from None


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without nulls, which templates print as "None", and with both names for reasoning."""
    copy = {key: value for key, value in message.items() if value is not None}
    if "reasoning_content" in copy:
        copy = {"thinking": copy["reasoning_content"], **copy}
    return copy


def _mark_end(chat: list[dict[str, Any]]) -> None:
    """Mark where the last message ends. The space after the mark shows if the template trims."""
    match chat[-1].get("content") if chat else None:
        case str(text):
            chat[-1]["content"] = f"{text}{_END_MARK} "
        case [*parts, {"text": str(text)} as last]:
            chat[-1]["content"] = [*parts, {**last, "text": f"{text}{_END_MARK} "}]
        case _:
            raise BadRequest("the last message has no text to continue.", "continue_final_message")


def _cut_at_end(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        message = "the model's chat template leaves out the last message."
        raise BadRequest(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
