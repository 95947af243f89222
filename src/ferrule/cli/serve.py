"""`ferrule serve`: serves one model, or several, over HTTP."""

from collections.abc import Sequence

from ferrule.cli.parser import SettingsParser


def run(arguments: Sequence[str]) -> None:
    parser = SettingsParser("serve", "Serve one model, or several, over HTTP.", several=True)
    models, _ = parser.parse_all(arguments)
    from ferrule.api.server import serve  # only now, so that --help and a typo answer at once

    serve(*models)
