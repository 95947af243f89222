"""Starts a worker process. This imports little, so that `ferrule serve` can do it first of all."""

import errno
import mmap
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

from ferrule.utils.errors import StartError
from ferrule.utils.system import anonymous_file

# -P keeps the current folder off the module path.
COMMAND = [sys.executable, "-P", "-m", "ferrule.worker"]


class SpawnedWorker:
    """The process, which imports what it needs and then waits for Start; and our ends of it."""

    def __init__(self) -> None:
        try:
            with ExitStack() as passed_on, ExitStack() as undo:
                self.socket, theirs = socket.socketpair()
                undo.enter_context(self.socket)
                passed_on.enter_context(theirs)
                passed_on.callback(os.close, counter := anonymous_file(8))
                self.staging = undo.enter_context(os.fdopen(anonymous_file(0), "rb"))
                self.heartbeat = memoryview(mmap.mmap(counter, 8)).cast("Q")
                self.process = _spawn([theirs.fileno(), counter, self.staging.fileno()])
                undo.pop_all()
        except OSError as error:
            raise StartError(f"Cannot start the worker process: {error.strerror}.") from None

    def close(self) -> None:
        """Ends the process now. The socket is left to whoever reads it."""
        self.process.kill()
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        self.staging.close()
        self.heartbeat = memoryview(bytes(8)).cast("Q")  # The mapping held a descriptor.


def _spawn(descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Start a worker from a thread that outlives it: Linux kills it when that thread ends."""
    spawned: queue.SimpleQueue[subprocess.Popen[bytes] | OSError] = queue.SimpleQueue()

    def be_its_parent() -> None:
        # The worker inherits the mask. So a Ctrl-C or SIGTERM to the whole process group leaves
        # it running, from its first instruction on, while the front end drains.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            process = subprocess.Popen(
                [*COMMAND, *map(str, descriptors)],
                stdin=subprocess.PIPE,  # the lifeline: it closes when we die
                pass_fds=descriptors,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # or NumPy starts one a core
            )
        except OSError as error:
            spawned.put(error)
        else:
            spawned.put(process)
            process.wait()

    try:
        threading.Thread(target=be_its_parent, name="ferrule-worker-parent", daemon=True).start()
    except RuntimeError as error:  # The user, or the cgroup, is at its limit of processes.
        raise OSError(errno.EAGAIN, str(error)) from None
    if isinstance(result := spawned.get(), OSError):
        raise result
    return result
