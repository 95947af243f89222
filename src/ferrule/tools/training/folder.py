"""The output folder: whose it is, and how a file enters it whole or not at all."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ferrule.core.errors import StartError
from ferrule.core.files import read_json, write_whole

FORMAT_VERSION = 1
"""Of the files that only training reads."""

WORK = "training"


@contextmanager
def claim(output: Path, model: str, prompts: str | None) -> Iterator[Path]:
    """Holds `output` for one run, and gives its folder of work.

    `model` and `prompts` are fingerprints, which must be those of any earlier run there.
    """
    work = output / WORK
    label = {"ferrule_format_version": FORMAT_VERSION, "model": model, "prompts": prompts}
    path = work / "run.json"
    try:
        output.mkdir(parents=True, exist_ok=True)
        if not path.exists() and any(map(_is_content, output.rglob("*"))):
            raise StartError(
                f"{output} holds files that `ferrule train-draft` did not write; "
                "give --output a new or empty folder."
            )
        work.mkdir(exist_ok=True)
        lock = (work / ".lock").open("w")
    except OSError as error:
        raise StartError(f"Cannot write to {output}: {error.strerror}; see --output.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"Another `ferrule train-draft` is at work in {output}.") from None
        if not path.exists():
            write_whole(path, json.dumps(label).encode())
        found = read_json(path)
        check_version(path, found.get("ferrule_format_version"))
        if found.get("model") != model:
            raise StartError(f"{output} was made for another model; give --output a new folder.")
        if found.get("prompts") != prompts:
            begun = "with other --prompts" if found.get("prompts") else "without --prompts"
            raise StartError(f"{output} was begun {begun}; do the same, or use a new --output.")
        yield work


def check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise StartError(
            f"{path} has format version {version!s:.20}, and this Ferrule reads "
            f"{FORMAT_VERSION}; resume with the Ferrule that wrote it, or use a new --output."
        )


def _is_content(path: Path) -> bool:
    return not (path.is_dir() or path.name.startswith("."))
