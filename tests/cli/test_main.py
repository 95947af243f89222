"""Entry points, exit statuses, and what start-up imports."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from ferrule.utils.errors import StartError


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

    assert python("-m", "ferrule", "--version").stdout == f"ferrule {project['version']}\n"


@pytest.mark.parametrize("entry", [["ferrule", "serve"], ["ferrule.launch_server"]])
def test_each_entry_point_refuses_in_one_sentence(entry):
    result = python("-m", *entry, "--model-path", "m", "--prot", "1")

    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "ferrule: There is no flag '--prot'; did you mean --port?\n"


@pytest.mark.parametrize(
    ("arguments", "shown"), [([], "serve"), (["serve", "--help"], "--max-total-tokens N")]
)
def test_help_imports_nothing_heavy(arguments, shown):
    result = python("-X", "importtime", "-m", "ferrule", *arguments)

    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert shown in result.stdout
    assert "ferrule.cli.main" in imported
    assert not imported & {"numpy", "yaml", "starlette", "tokenizers", "huggingface_hub", "torch"}


def test_a_misspelt_command_gets_a_suggestion(refusal):
    assert refusal("sevre m") == "ferrule: There is no command 'sevre'; did you mean serve?"


@pytest.mark.parametrize("line", ["route", "pool --apikey=hunter2"])
def test_a_command_without_settings_refuses_in_one_sentence_too(refusal, line):
    assert "hunter2" not in refusal(line)


@pytest.mark.parametrize(
    ("error", "status", "lines"),
    [
        (StartError("Port 1 is busy."), 1, ["ferrule: Port 1 is busy."]),
        (KeyboardInterrupt, 130, []),
    ],
)
def test_a_start_that_ends_early_shows_no_traceback(run, error, status, lines):
    def serve(models, spawned):
        raise error

    result = run("serve m", serve)

    assert (result.status, result.lines) == (status, lines)
