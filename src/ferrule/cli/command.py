"""What the command lines of all commands share."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from ferrule.config.flags import Flag, closest, dashed, quoted
from ferrule.utils.errors import StartError


class CommandParser(argparse.ArgumentParser):
    """Refuses a command line in one sentence, which shows no value of an unknown flag."""

    def __init__(self, command: str, description: str, operands: str = "", **more: Any) -> None:
        usage = " ".join(filter(None, ("%(prog)s", operands, "[flags]")))
        super().__init__(f"ferrule {command}", usage, description, **more)

    def add_flag(self, flag: Flag, metavar: str, **shape: Any) -> None:
        """A flag of this command alone, whose value is checked as a setting's is."""
        name = dashed(flag.name)
        self.add_argument(name, metavar=metavar, help=flag.help, type=flag.parse, **shape)

    def parse_flags(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, rest = self.parse_known_args(arguments)
        if rest:
            typed = rest[0].partition("=")[0]
            close = closest(typed, list(self._option_string_actions))
            advice = f"did you mean {close}?" if close else "see --help."
            raise StartError(f"There is no flag {quoted(typed)}; {advice}")
        return options

    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message.removeprefix('argument ')}.")
