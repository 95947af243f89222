"""Times prompts that ask for an edit of their own text, with the default speculation and with none.

    python -m benchmarks.speculation MODEL [--rounds 3] [flags for both servers]

The two servers answer each prompt in turns. Tokens are counted after the first, and the answers
must be the same.
"""

import argparse
import time
from statistics import median

from tests.support.server import Server

EDITS = [
    '''Rename the class `Basket` to `Cart` in this code, and give the whole code back.

```python
class Basket:
    """The goods that a customer is about to buy."""

    def __init__(self, prices):
        self.prices = prices
        self.counts = {}

    def add(self, name, count=1):
        if name not in self.prices:
            raise KeyError(f"We do not sell {name}.")
        self.counts[name] = self.counts.get(name, 0) + count

    def remove(self, name):
        del self.counts[name]

    def total(self, discount=0.0):
        full = sum(self.prices[name] * count for name, count in self.counts.items())
        return round(full * (1 - discount), 2)
```''',
    """Correct the spelling mistakes in this text, and give the whole text back.

The library will be closed from Monday to Thursday while the roof is repared. Books that are \
due in that week may be kept until the following Saturday, and no fines will be charged. The \
reading room on the ground floor reopens first, but the children's corner stays shut untill \
the paint has dried. If you have reserved a book, we will send you a message as soon as it can \
be colected. Our evening talks move to the town hall, where there is room for eighty guests. \
We are sorry for the trouble, and we thank you for your patience.""",
    """Change the port to 9090 in this JSON file, and give the whole file back.

```json
{
  "name": "inventory",
  "server": {"host": "localhost", "port": 8080, "workers": 4, "timeout_seconds": 30},
  "database": {"engine": "postgresql", "pool_size": 10, "read_only": false},
  "logging": {"level": "info", "file": "logs/inventory.log", "keep_days": 14},
  "features": ["search", "export", "barcode_scanner", "low_stock_alerts"]
}
```""",
]


def answer(server, prompt):
    """Its text, its tokens after the first, and the seconds that those took."""
    messages, times, text = [{"role": "user", "content": prompt}], [], ""
    options = {"temperature": 0, "max_tokens": 256, "stream_options": {"include_usage": True}}
    chat = server.openai().chat.completions
    for chunk in chat.create(model="any", messages=messages, stream=True, **options):
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            times.append(time.perf_counter())
            text += piece
    return text, chunk.usage.completion_tokens - 1, times[-1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    with (
        Server(args.model, *flags) as default,
        Server(args.model, *flags, "--speculative-algorithm", "NONE") as plain,
    ):
        speeds = {default: [], plain: []}
        for _ in range(args.rounds):
            turns = [[answer(server, prompt) for server in speeds] for prompt in EDITS]
            assert all(ours[0] == theirs[0] for ours, theirs in turns), "the answers differ"
            for samples, answers in zip(speeds.values(), zip(*turns, strict=True), strict=True):
                _, tokens, seconds = zip(*answers, strict=True)
                samples.append(sum(tokens) / sum(seconds))
    ours, theirs = map(median, speeds.values())
    print(f"tokens/s: {ours:.1f} by default, {theirs:.1f} with NONE; {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
