"""One member of a trainer's torch.distributed group: `python -m ferrule.distributed.receiver`.

It is a process of its own, so that the group outlives a worker, and a broadcast that hangs or
aborts stops no request. Each line of input is a command as JSON, and gets one line of output: null,
or the reason for a failure. The first command joins the group, and each later one takes a bucket.
"""

import json
import math
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d
from torch.distributed.rendezvous import rendezvous

from ferrule.weights.tensors import SAFETENSORS_TYPES

CODES = {name: code for code, name in SAFETENSORS_TYPES.items()}


class Receiver:
    def __init__(
        self, url: str, rank: int, size: int, name: str, backend: str, gpu: int, timeout_s: float
    ) -> None:
        timeout = timedelta(seconds=timeout_s)
        self._place = torch.device("cpu")
        if backend == "nccl":
            if not torch.cuda.is_available():
                raise ValueError("nccl needs a GPU, and this server has none; use gloo")
            torch.cuda.set_device(gpu)
            self._place = torch.device("cuda", gpu)
        # Trainers make their side beside their default group, which only this private call allows.
        store, _, _ = next(rendezvous(url, rank, size, timeout=timeout))
        store.set_timeout(timeout)
        make: Any = c10d._new_process_group_helper
        self._group, _ = make(
            size,
            rank,
            [],
            c10d.Backend(backend),
            c10d.PrefixStore(name, store),
            name,
            None,
            timeout,
        )

    def receive(self, tensors: list[tuple[str, str, list[int]]], path: str | None) -> None:
        """Rank 0 sends each tensor in turn. They go to `path`, if given, as safetensors."""
        header, end = {}, 0
        for name, dtype, shape in tensors:
            begin, end = end, end + math.prod(shape) * getattr(torch, dtype).itemsize
            header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [begin, end]}
        with ExitStack() as stack:
            if file := stack.enter_context(Path(path).open("wb")) if path else None:
                encoded = json.dumps(header).encode()
                encoded += b" " * (-len(encoded) % 8)
                file.write(len(encoded).to_bytes(8, "little") + encoded)
            for _, dtype, shape in tensors:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._place)
                self._group.broadcast(tensor, 0).wait()
                if file:
                    file.write(tensor.cpu().view(-1).view(torch.uint8).numpy().data)


def main() -> None:
    commands, answers = sys.stdin, os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Gloo prints there.
    receiver = None
    for line in commands:
        try:
            if receiver:
                receiver.receive(**json.loads(line))
            else:
                receiver = Receiver(**json.loads(line))
        except Exception as error:
            print(json.dumps(str(error).partition("\n")[0][:400]), file=answers, flush=True)
            break
        print("null", file=answers, flush=True)
    sys.stderr.flush()
    os._exit(0)  # A tidy exit would wait for the other members.


if __name__ == "__main__":
    main()
