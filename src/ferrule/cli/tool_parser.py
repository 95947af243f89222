"""The command line of a command that takes none of the server's settings."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from ferrule.core.errors import StartError
from ferrule.core.flags import closest, quoted


class ToolParser(argparse.ArgumentParser):
    """Refuses a command line in one sentence, which shows no value of an unknown flag."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"ferrule {command}", "%(prog)s [flags]", description)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, rest = self.parse_known_args(arguments)
        if rest:
            typed = rest[0].partition("=")[0]
            close = closest(typed, list(self._option_string_actions))
            advice = f"did you mean {close}?" if close else "see --help."
            raise StartError(f"There is no flag {quoted(typed)}; {advice}")
        return options

    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message.removeprefix('argument ')}.")
