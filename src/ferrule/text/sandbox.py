"""The Jinja environment that chat templates are written for. Importing it takes a while."""

import json
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, ext, nodes, parser, sandbox, utils
from jinja2.exceptions import SecurityError

from ferrule.text.clock import strftime_now
from ferrule.utils.errors import BadRequest


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Dict:
    """Stands in for the class, whose unbound methods would change a dict past the sandbox."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(utils.Namespace):
    """Jinja's own takes any name, even one that Python would call as a special method."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        utils.Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and no model was trained on that."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def compile_template(source: str) -> Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        dict=_Dict(),
        namespace=_Namespace,
        raise_exception=_raise_exception,
        strftime_now=strftime_now,
    )
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise BadRequest(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
