"""Times streams on several LoRA adapters against the same streams on the base model.

    python -m benchmarks.lora MODEL [--streams 16] [--adapters 4] [--rank 16] [server flags]

The adapters are random and change all linears. One server has them and another has no LoRA; they
take turns. Each round has new prompts, and its rate counts their time too. Speculation is off,
since a random adapter changes how much of the text repeats.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from ferrule.weights.hub import find_model
from tests.support.adapters import write_adapter
from tests.support.crowd import crowd
from tests.support.server import Server


def tokens_per_s(server, adapters, args):
    sampling = {"max_new_tokens": args.output, "temperature": 0, "ignore_eos": True}
    bodies = [
        {
            "input_ids": random.choices(range(100, 10000), k=args.prompt),
            "sampling_params": sampling,
            "lora_path": adapters[stream % len(adapters)],
        }
        for stream in range(args.streams)
    ]
    began_s = time.perf_counter()
    tokens = sum(len(reply["output_ids"]) for reply in crowd(server.port, bodies))
    return tokens / (time.perf_counter() - began_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    sizes = {"streams": 16, "adapters": 4, "rank": 16, "prompt": 32, "output": 96, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, flags = parser.parse_known_args()
    flags = ["--speculative-algorithm", "NONE", *flags]
    model, names = find_model(args.model), [f"adapter-{n}" for n in range(args.adapters)]
    with tempfile.TemporaryDirectory() as root:
        paths = [
            f"{name}={write_adapter(Path(root, name), model, seed, args.rank, size=0.05)}"
            for seed, name in enumerate(names)
        ]
        with Server(model, *flags) as plain, Server(model, *flags, "--lora-paths", *paths) as lora:
            cases = {
                "without LoRA": (plain, [None]),
                "the base, with adapters loaded": (lora, [None]),
                f"{args.adapters} adapters of rank {args.rank}": (lora, names),
            }
            rounds = [
                [tokens_per_s(*case, args) for case in cases.values()] for _ in range(args.rounds)
            ]
    rates = list(map(median, zip(*rounds, strict=True)))
    for name, rate in zip(cases, rates, strict=True):
        print(f"{name:<34}{rate:8.1f} tokens/s {rate / rates[0]:7.1%}")


if __name__ == "__main__":
    main()
