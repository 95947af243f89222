"""Times the tiered cache: a prefix that comes back from files, and a workload that never hits.

    python -m benchmarks.tiers restore MODEL [--tokens 4096] [flags for the servers]
    python -m benchmarks.tiers misses MODEL [--rounds 30] [flags for the servers]

`restore` reads the files after /flush_cache, after a restart, and after a restart that finds them
only on the disk. `misses` gives a server with files and a plain one the same new prompts in turns.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.crowd import crowd, outputs, seeded
from tests.support.server import Server
from tests.support.tiers import in_folder, keep_only_files, sources, wait_until_saved


def random_body(rng, tokens, new_tokens):
    return seeded(rng.choices(range(1000, 30000), k=tokens), 1, new_tokens)


def timed(server, bodies):
    began = time.perf_counter()
    replies = crowd(server.port, bodies)
    return time.perf_counter() - began, replies


def drop_from_page_cache(folder):
    for path in Path(folder).glob("*/v*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restore(arguments, flags, folder):
    rng = random.Random(0)
    warming, body = random_body(rng, 8, 2), random_body(rng, arguments.tokens + 1, 1)

    def again(server, label):
        seconds, replies = timed(server, [body])
        assert sources(replies[0]) == (0, 0, arguments.tokens), sources(replies[0])
        assert outputs(replies) == outputs(computed)
        print(f"{label}: {seconds:.3f} s, {compute_s / seconds:.0f} times as fast")

    with Server(arguments.model, *flags, *in_folder(folder)) as server:
        timed(server, [warming])
        compute_s, computed = timed(server, [body])
        print(f"computed: {compute_s:.3f} s")
        keep_only_files(server)
        again(server, "from files")
    for label in ("after a restart", "after a restart, from the disk"):
        if label.endswith("disk"):
            drop_from_page_cache(folder)
        with Server(arguments.model, *flags, *in_folder(folder)) as server:
            timed(server, [warming])
            again(server, label)


def misses(arguments, flags, folder):
    rng, ratios, totals = random.Random(0), [], {}
    with (
        Server(arguments.model, *flags) as plain,
        Server(arguments.model, *flags, *in_folder(folder)) as tiered,
    ):
        for number in range(arguments.rounds + 1):
            bodies, seconds = [random_body(rng, 256, 16) for _ in range(2)], {}
            for server in (plain, tiered) if number % 2 else (tiered, plain):
                seconds[server], _ = timed(server, bodies)
                wait_until_saved(tiered)
            if number:  # The first round warms up.
                ratios.append(seconds[tiered] / seconds[plain])
                totals = {server: totals.get(server, 0) + s for server, s in seconds.items()}
        assert not tiered.metric("cached_tokens_total")
        files = tiered.metric("hicache_file_writes_total")
    print(f"plain {totals[plain]:.2f} s, tiered {totals[tiered]:.2f} s, {files:.0f} files")
    loss = totals[tiered] / totals[plain] - 1
    spread = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    print(f"{loss:+.1%} in all; by round {median(ratios) - 1:+.1%}, from {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=["restore", "misses"])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=30)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        (restore if arguments.case == "restore" else misses)(arguments, flags, folder)


if __name__ == "__main__":
    main()
