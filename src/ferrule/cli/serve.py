"""`ferrule serve`: serves one model, or several, over HTTP."""

import gc
from collections.abc import Sequence
from contextlib import closing

from ferrule.engine.spawn import SpawnedWorker
from ferrule.utils.system import raise_open_file_limit


def run(arguments: Sequence[str]) -> None:
    """The imports are late so that the worker's run beside them, and --help waits for few."""
    raise_open_file_limit()
    gc.disable()  # Imports make many objects and little garbage. `serve` turns it on again.
    try:
        with closing(SpawnedWorker()) as spawned, spawned.socket:
            from ferrule.cli.parser import SettingsParser

            parser = SettingsParser("serve", "Serve one model, or several, over HTTP.", True)
            models, _ = parser.parse_all(arguments)
            from ferrule.api.server import serve

            serve(models, spawned)
    finally:
        gc.enable()
