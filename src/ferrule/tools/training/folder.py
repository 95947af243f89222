"""Locks the output folder, and checks that it was begun with the same model and prompts."""

import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json, write_whole

FORMAT_VERSION = 1
"""Of the shards and the checkpoint, which only training reads."""

RUN_VERSION = 2
"""Of run.json, which names the model and the prompts that they come from."""

WORK = "training"


@contextmanager
def lock_output(
    output: Path, model: str, prompts: str | None, sampled_digest: Callable[[], str]
) -> Iterator[Path]:
    """Locks `output` for one run, and yields its training/ folder.

    `model` and `prompts` are digests, which must be those of any earlier run there.
    """
    work = output / WORK
    label = {"ferrule_format_version": RUN_VERSION, "model": model, "prompts": prompts}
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
        found = read_json(path) if path.exists() else label
        version = found.get("ferrule_format_version")
        check_version(path, version, RUN_VERSION)
        if found.get("model") != (sampled_digest() if version == 1 else model):
            raise StartError(
                f"{output} was made for another model, tokenizer, --dtype, --quantization or "
                "--kv-cache-dtype; use the same, or give --output a new folder."
            )
        # Version 1 digested fewer of a file's columns, so its digest differs for the same file.
        # Other prompts do no harm there: each stored answer stands by itself.
        is_reread = version == 1 and prompts and found.get("prompts")
        if found.get("prompts") != prompts and not is_reread:
            begun = "with other --prompts" if found.get("prompts") else "without --prompts"
            raise StartError(f"{output} was begun {begun}; do the same, or use a new --output.")
        if found.get("prompts") != prompts:
            print(f"The prompts differ from those that {output} began with; using the new ones.")
        if version == 1 or not path.exists():
            write_whole(path, json.dumps(label).encode())
        yield work


def check_version(path: Path, version: object, newest: int = FORMAT_VERSION) -> None:
    if str(version) not in map(str, range(1, newest + 1)):
        raise StartError(
            f"{path} has format version {version!s:.20}, and this Ferrule reads up to "
            f"{newest}; resume with the Ferrule that wrote it, or use a new --output."
        )


def _is_content(path: Path) -> bool:
    return not (path.is_dir() or path.name.startswith("."))
