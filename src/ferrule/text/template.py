"""Finds a model's chat template and renders conversations with it, as transformers does."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ferrule.core.errors import BadRequest, StartError
from ferrule.core.files import read_json, read_text
from ferrule.text.tokenizer import Tokenizer, read_optional

if TYPE_CHECKING:
    import jinja2

_BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
}
_RESERVED = ("messages", "tools", "add_generation_prompt")
_END_MARK = "FERRULE_FINAL_MESSAGE_ENDS_HERE"


class ChatTemplate:
    """A model's chat templates by name. Any number of threads may render at once."""

    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        """`override` is the value of --chat-template: a file or a built-in name."""
        self._variables = {"documents": None, **tokenizer.named_tokens}
        self._sources = _from_flag(override) if override else _from_model(tokenizer)
        self._compiled: dict[str, jinja2.Template] = {}
        if override:  # A model's own template waits for a chat: completions work without it.
            try:
                self._template(with_tools=False)
            except BadRequest as error:
                raise StartError(f"--chat-template {override}: {error}") from None

    @property
    def source(self) -> str:
        """The text of all the templates, from which parsers are detected. Empty if none."""
        return "\n".join(self._sources.values())

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt's text. Encode it without adding special tokens."""
        template = self._template(with_tools=bool(tools))
        for name in _RESERVED:
            if kwargs and name in kwargs:
                raise BadRequest(f"{name!r} comes from the request itself.", "chat_template_kwargs")
        chat = [_for_template(message) for message in messages]
        if continue_final_message:
            _mark_end(chat)
        variables = {**self._variables, **(kwargs or {}), "messages": chat, "tools": tools or None}
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        try:
            text = template.render(variables)
        except Exception as error:  # A template is a program: odd input can raise anything.
            raise BadRequest(
                f"the model's chat template cannot render this conversation: {error!s:.300}",
                "messages",
            ) from None
        return _cut_at_end(text) if continue_final_message else text

    def _template(self, with_tools: bool) -> "jinja2.Template":
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise BadRequest(
                "This model has no default chat template. Use /v1/completions, or start the "
                "server with --chat-template."
            )
        if name not in self._compiled:
            self._compiled[name] = _compile(self._sources[name])
        return self._compiled[name]


def _from_flag(value: str) -> dict[str, str]:
    if value in _BUILT_IN:
        return {"default": _BUILT_IN[value]}
    path = Path(value).expanduser()
    if not path.exists():
        raise StartError(
            f"--chat-template {value} is neither a file nor a built-in template "
            f"({', '.join(_BUILT_IN)}). Give a Jinja file, or leave the flag out to use the "
            "model's own template."
        )
    if path.suffix != ".json":
        return {"default": read_text(path)}
    if sources := _by_name(read_json(path).get("chat_template"), path):
        return sources
    raise StartError(f'--chat-template {value} has no "chat_template" key. Give a Jinja file.')


def _from_model(tokenizer: Tokenizer) -> dict[str, str]:
    folder = tokenizer.folder
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    legacy = folder / "chat_template.json"
    return (
        {name: read_text(path) for name, path in files.items()}
        or _by_name(tokenizer.config.get("chat_template"), folder / "tokenizer_config.json")
        or _by_name(read_optional(legacy).get("chat_template"), legacy)
    )


def _by_name(value: Any, path: Path) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {item.get("name"): item.get("template") for item in value}
    if isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
        return value
    raise StartError(f"chat_template in {path} must be a string or a list of {{name, template}}.")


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
        raise BadRequest(
            "the model's chat template leaves out the last message.", "continue_final_message"
        )
    return before if after.startswith(" ") else before.rstrip()


def _compile(source: str) -> "jinja2.Template":
    from jinja2 import TemplateError, TemplateSyntaxError, ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """{% generation %} marks the assistant's text for training. Here it is only a scope."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Jinja's own filter escapes HTML and sorts keys, and no model was trained on that."""
        return json.dumps(
            value,
            ensure_ascii=ensure_ascii,
            indent=indent,
            separators=separators,
            sort_keys=sort_keys,
        )

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = time.strftime
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise BadRequest(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
