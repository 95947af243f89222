"""Times a picture's first and second question, and the pauses that it causes in another stream.

python -m benchmarks.pictures MODEL PROMPT [--processor JSON]; PROMPT holds the placeholder.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

import ferrule


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--processor", default="{}", help="Keys of the image processor, as JSON.")
    arguments = parser.parse_args()
    config = json.dumps({"image": json.loads(arguments.processor)})
    with ferrule.Engine(arguments.model, mm_process_config=config) as engine:

        def ask(seed: int, question: str) -> float:
            pixels = np.random.default_rng(seed).integers(256, size=(1024, 1024, 3), dtype=np.uint8)
            picture, began = Image.fromarray(pixels), time.perf_counter()
            engine.generate(arguments.prompt + question, {"max_new_tokens": 1}, image_data=picture)
            return time.perf_counter() - began

        print(f"First token: {ask(0, 'What is it?'):.2f} s; again: {ask(0, 'Any text?'):.2f} s")
        endless, times = {"max_new_tokens": 4000, "ignore_eos": True}, []
        with ThreadPoolExecutor() as pool:
            asked = None
            for _ in engine.generate("Once upon a time", endless, stream=True):
                times.append(time.perf_counter())
                asked = asked or pool.submit(ask, 1, "What is it?")
                if asked.done():
                    break
        assert asked
        pauses = np.diff(times)
        print(f"Beside a stream: {asked.result():.2f} s")
        print(f"Its pauses: median {np.median(pauses):.2f} s, longest {pauses.max():.2f} s")


if __name__ == "__main__":
    main()
