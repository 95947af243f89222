"""The worker process: `python -m ferrule.worker LINK HEARTBEAT`, given two open descriptors."""

import gc
import mmap
import os
import socket
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

from ferrule.backends.load import load_executor
from ferrule.core import logs
from ferrule.core.errors import StartError
from ferrule.core.messages import Failed, Ready
from ferrule.core.system import die_with_parent
from ferrule.scheduler.scheduler import Scheduler
from ferrule.worker.grammars import Grammars
from ferrule.worker.link import Link
from ferrule.worker.loop import serve


def run(link: Link, heartbeat: mmap.mmap) -> None:
    (start,) = link.receive(wait=True)
    settings = start.settings
    logs.configure(settings)
    try:
        counter = np.frombuffer(heartbeat, np.uint64)
        executor = load_executor(settings, Path(start.folder), start.tokenizer_size, counter)
    except StartError as error:
        link.send(Failed(str(error)))
        return
    scheduler = Scheduler(executor.plan, settings)
    grammars = Grammars(start, executor.plan, link.wake)
    gc.freeze()  # Full collections would otherwise walk every imported module between two steps.
    link.send(Ready(executor.plan, executor.description))
    overlap = not settings.disable_overlap_schedule
    serve(link, scheduler, executor, grammars, memoryview(heartbeat).cast("Q"), overlap)


def exit_with_lifeline() -> None:
    """Standard input closes when the front end dies, on every system and however it died."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    die_with_parent()
    threading.Thread(target=exit_with_lifeline, daemon=True).start()
    link_descriptor, heartbeat_descriptor = map(int, sys.argv[1:])
    # A child that held the link would hide our death from the front end.
    os.set_inheritable(link_descriptor, False)
    link = Link(socket.socket(fileno=link_descriptor))
    try:
        run(link, mmap.mmap(heartbeat_descriptor, 8))
    except ConnectionError:
        pass
    except BaseException:  # which includes a panic in a Rust library
        traceback.print_exc()
    os._exit(1)  # A tidy exit would wait for threads that may be stuck.


if __name__ == "__main__":
    main()
