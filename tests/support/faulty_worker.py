"""The real worker, with faults that a test asks for.

A request's cache salt names what happens when the executor is handed it: "crash" or "hang", with
"@N" to wait for the step that samples its Nth token; or "spin", which computes for a while with no
heartbeat. The file named by FAULTS may hold a JSON object that changes the next start:
{"fail": message}, {"exit": code}, {"mask_s": seconds that each mask takes} or {"settings": {...}}.
"""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

from msgspec.structs import replace

from ferrule.utils.errors import StartError
from ferrule.worker import __main__ as worker

load_executor = worker.load_executor


class FaultyExecutor:
    def __init__(self, executor):
        self.executor = executor
        self.plan, self.description = executor.plan, executor.description
        self.sample, self.control = executor.sample, executor.control
        self.sequences = {}

    def execute(self, step):
        for new in step.new_sequences:
            self.sequences[new.req_index] = [new.request.cache_key.salt, len(new.output)]
        for seq in step.scheduled:
            state = self.sequences[seq.req_index]
            state[1] += seq.sample
            fault, _, token = state[0].partition("@")
            if fault in ("crash", "hang") and state[1] >= int(token or 0):
                if fault == "crash":
                    os.kill(os.getpid(), signal.SIGUSR1)  # fatal, and leaves no core file
                ctypes.PyDLL(None).sleep(600)  # in native code, holding the GIL
            until_s = time.monotonic() + 1.5
            while fault == "spin" and time.monotonic() < until_s:
                pass
        self.executor.execute(step)


def load_faulty(settings, *arguments):
    path = Path(os.environ["FAULTS"])
    faults = json.loads(path.read_text()) if path.exists() else {}
    if "fail" in faults:
        raise StartError(faults["fail"])
    if "exit" in faults:
        os._exit(faults["exit"])
    if "mask_s" in faults:
        from ferrule.text.matcher import Matcher

        mask = Matcher.mask
        Matcher.mask = lambda self: time.sleep(faults["mask_s"]) or mask(self)
    settings = replace(settings, **faults.get("settings", {}))
    return FaultyExecutor(load_executor(settings, *arguments))


if __name__ == "__main__":
    worker.load_executor = load_faulty
    worker.main()
