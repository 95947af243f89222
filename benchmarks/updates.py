"""Times weight updates against a start, and measures the memory that a release gives back.

    python -m benchmarks.updates MODEL [--rounds 3] [server flags]

Each time ends with a first token. A new checkpoint must be hashed, for a start as for an update,
and a known one has its digests in the cache. So both are timed.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from ferrule.weights.hub import find_model
from tests.support.crowd import seeded
from tests.support.server import Server

MIB = 2**20
FROM_DISK = "/update_weights_from_disk"


def timed(server, route, **arguments):
    began = time.perf_counter()
    server.http.post(route, **arguments).raise_for_status()
    server.post("/generate", **seeded([5], 0, 1))
    return time.perf_counter() - began


def one_round(folder, flags, scratch):
    first, copy = (shutil.copytree(folder, Path(scratch, name)) for name in ("first", "copy"))
    figures = {}
    for kind in ("new", "known"):
        began = time.perf_counter()
        with Server(first, *flags) as server:
            server.post("/generate", **seeded([5], 0, 1))
            figures[f"start on {kind} files, s"] = time.perf_counter() - began
            body = {"model_path": str(copy)}
            figures[f"update to {kind} files, s"] = timed(server, FROM_DISK, json=body)
    with Server(first, *flags) as server:
        with (copy / "model.safetensors").open("rb") as file:
            pieces = iter(lambda: file.read(MIB), b"")
            figures["over HTTP, s"] = timed(server, "/update_weights_from_tensor", content=pieces)
        server.post("/generate", **seeded(list(range(100, 612)), 0, 1))
        figures["loaded, MiB"] = server.worker.memory_info().rss / MIB
        server.post("/release_memory_occupation")
        figures["released, MiB"] = server.worker.memory_info().rss / MIB
        figures["resume, s"] = timed(server, "/resume_memory_occupation")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    folder, rounds = find_model(args.model), []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            rounds.append(one_round(folder, flags, scratch))
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name:26} {median(values):8.2f}   ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
