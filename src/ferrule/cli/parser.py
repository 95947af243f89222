"""Turns a command line, in either generation of SGLang's spellings, into settings."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ferrule.core import logs
from ferrule.core.errors import StartError
from ferrule.core.flags import Flag, Words, dashed, quoted, resolve
from ferrule.core.options import settings_from
from ferrule.core.settings import FLAGS, SPELLINGS, Settings


class SettingsParser(argparse.ArgumentParser):
    """Takes a model and every setting. A command may add flags of its own."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            prog=f"ferrule {command}",
            usage="%(prog)s MODEL [flags]",
            description=description,
            epilog="SGLang's other flags are ignored or refused by name; see docs/flags.md.",
            allow_abbrev=False,
        )
        self.add_argument("MODEL", nargs="?", help="The same as --model-path.")
        self.add_argument(
            "--config",
            metavar="FILE",
            action="append",
            default=[],
            help="A YAML file of flags. The command line wins.",
        )
        topics = dict.fromkeys(flag.topic for flag in FLAGS.values() if flag.fate == "used")
        groups = {topic: self.add_argument_group(topic) for topic in topics}
        for flag in FLAGS.values():
            group = groups.get(flag.topic, self)
            group.add_argument(*map(dashed, flag.names), default=None, **_shape(flag))

    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message.removeprefix('argument ')}.")

    def parse(self, arguments: Sequence[str]) -> tuple[Settings, argparse.Namespace]:
        """The settings and the command's own flags. Starts the log, to say what it ignores."""
        parsed, extra = self.parse_known_args(self._spelled_out(arguments))
        options = {k: v for k, v in vars(parsed).items() if k in FLAGS and v is not None}
        if extra:
            raise StartError(
                f"{quoted(extra[0].partition('=')[0])} belongs to no flag; see --help."
            )
        if parsed.MODEL is not None and "model_path" in options:
            raise StartError(
                f"{quoted(parsed.MODEL)} belongs to no flag, and --model-path names the model."
            )
        if parsed.MODEL is not None:
            options["model_path"] = parsed.MODEL
        for file in reversed(parsed.config):
            from ferrule.cli.config import read_options

            options = read_options(Path(file)) | options
        notes: list[str] = []
        settings = settings_from(options, notes.append)
        logger = logs.configure(settings)
        for note in notes:
            logger.warning(note)
        return settings, parsed

    def _spelled_out(self, arguments: Sequence[str]) -> list[str]:
        """Expands prefixes. Argparse would call one ambiguous that fits two names of one flag."""
        own = [action.dest for action in self._actions if action.option_strings]
        names = {name: name for name in own} | SPELLINGS
        spelled = []
        for argument in arguments:
            typed, equals, value = argument.partition("=")
            is_flag = typed.startswith("--") and typed != "--"
            spelled.append(dashed(resolve(typed, names)) + equals + value if is_flag else argument)
        return spelled


def _metavar(flag: Flag) -> str:
    if flag.choices:
        return "{" + ",".join(flag.choices) + "}"
    if flag.type in (int, float):
        return "N" if flag.type is int else "X"
    return flag.form.upper()


def _shape(flag: Flag) -> dict[str, Any]:
    text = flag.help + (f" Default: {flag.default}." if flag.default else "")
    shape = {"help": text.replace("%", "%%") if flag.fate == "used" else argparse.SUPPRESS}
    if flag.type is bool:
        return shape | {"action": "store_true"}
    several = {"action": "extend", "nargs": "+"} if flag.type == Words else {}
    return shape | several | {"metavar": _metavar(flag)}
