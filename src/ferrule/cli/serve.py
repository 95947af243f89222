"""`ferrule serve`: serves a model over HTTP."""

from collections.abc import Sequence

from ferrule.cli.parser import SettingsParser


def run(arguments: Sequence[str]) -> None:
    settings, _ = SettingsParser("serve", "Serve a model over HTTP.").parse(arguments)
    from ferrule.api.server import serve  # only now, so that --help and a typo answer at once

    serve(settings)
