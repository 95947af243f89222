"""Runs command lines in this process, with the server replaced by a list of its settings."""

import os
import shlex
import sys
from types import SimpleNamespace

import pytest

from ferrule.cli.main import main
from ferrule.config.sglang_flags import IGNORED_VARIABLES, VARIABLE_PREFIXES


@pytest.fixture
def run(monkeypatch, capsys):
    for name in os.environ:
        if name.startswith(VARIABLE_PREFIXES) or name in IGNORED_VARIABLES:
            monkeypatch.delenv(name)

    def run(line, serve=None):
        served = []
        server = SimpleNamespace(serve=serve or (lambda models, _: served.extend(models)))
        monkeypatch.setitem(sys.modules, "ferrule.api.server", server)
        status = main(shlex.split(line))
        lines = capsys.readouterr().err.splitlines()
        return SimpleNamespace(
            status=status, lines=lines, settings=next(iter(served), None), models=served
        )

    return run


@pytest.fixture
def refusal(run):
    """The one sentence with which a command line is refused."""

    def refusal(line):
        result = run(line)
        assert (result.status, result.settings, len(result.lines)) == (1, None, 1)
        return result.lines[0]

    return refusal
