"""Reads a --config file: a YAML mapping from flag names to values."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ferrule.cli.models import Options
from ferrule.core.errors import StartError
from ferrule.core.files import read_text
from ferrule.core.flags import dashed, quoted, resolve
from ferrule.core.settings import FLAGS, SPELLINGS

MAX_BYTES = 256 * 1024
Pairs = list[tuple[yaml.Node, yaml.Node]]

# What comes before a line's value. Text copied from a web page has no-break spaces there.
_LEAD = re.compile(r"^[ \xa0]*(?:(?:-|[\w-]+:)[ \xa0]+)?", re.MULTILINE)


def read_config_file(path: Path) -> tuple[Options, dict[str, Options]]:
    """The file's options, each under its flag's main name; and those under `models`, by model."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise StartError(f"{path} is too large for --config, which takes {MAX_BYTES} bytes.")
    text = _LEAD.sub(lambda lead: lead[0].replace("\xa0", " "), read_text(path))
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return {}, {}
        if not isinstance(root, yaml.MappingNode):
            raise StartError(f"{path} must hold lines such as `port: 30000`.")
        sections: dict[str, Options] = {}
        for models in [node for key, node in root.value if key.value == "models"]:
            for key, options in _sections(models, path):
                if key.value in sections:
                    raise _at(key, path, f"The model {quoted(key.value)} is given twice.")
                sections[key.value] = options
        return _options([pair for pair in root.value if pair[0].value != "models"], path), sections
    except yaml.MarkedYAMLError as error:
        # PyYAML quotes the line and the word at fault, and either may be a key.
        problem = re.sub(r"(alias|tag|handle|anchor) ['\"].*", r"\1", error.problem or "")
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartError(f"{path} is not valid YAML{line}: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise StartError(f"{path} is not valid YAML.") from None


def _sections(models: yaml.Node, path: Path) -> Iterator[tuple[yaml.Node, Options]]:
    def entries(node: yaml.Node, example: str) -> Pairs:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        if not (pairs or node.tag.endswith(":null")) or any(k.id != "scalar" for k, _ in pairs):
            raise _at(node, path, f"expected lines like {example}.")
        return pairs

    for key, node in entries(models, "`NAME:`, each with its own flags below it"):
        yield key, _options(entries(node, "`quantization: fp8`"), path, of_a_model=True)


def _options(pairs: Pairs, path: Path, of_a_model: bool = False) -> Options:
    options: Options = {}
    for key, node in pairs:
        try:
            name = resolve(key.value if isinstance(key, yaml.ScalarNode) else "", SPELLINGS)
            if name in options:
                raise StartError(f"{dashed(name)} is given twice.")
            if of_a_model and FLAGS[name].topic == "HTTP":
                raise StartError(f"{dashed(name)} is the whole server's; move it out of `models`.")
            options[name] = _value(node)
            if options[name] is not None and FLAGS[name].fate == "used":
                FLAGS[name].parse(options[name])  # here, while the line is known
        except StartError as error:
            raise _at(key, path, str(error)) from None
    return options


def _at(node: yaml.Node, path: Path, problem: str) -> StartError:
    return StartError(f"{path}, line {node.start_mark.line + 1}: {problem}")


def _value(node: yaml.Node) -> object:
    """Scalars stay as typed, as on a command line: YAML would turn the key 0123 into 83."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return yaml.SafeLoader("").construct_document(node)
