"""How far each --quantization moves a model's predictions from bf16, on a text of your choice.

    python benchmarks/quality.py MODEL TEXT_FILE int8 int4

The method is llama-perplexity's with `-c 512 --kl-divergence`, so the figures compare with its
own: the text is cut into chunks of 512 tokens, and the second half of each is scored.
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ferrule.config.options import settings_from
from ferrule.protocol.request import Logprobs, Request
from ferrule.protocol.step import NewSequence, ScheduledSequence, Step
from ferrule.utils.files import read_text
from ferrule.weights.hub import find_model
from ferrule.weights.sizes import weight_bytes
from ferrule.worker.load import load_backend

CHUNK = 512
FIRST, SCORED = CHUNK // 2, CHUNK // 2 - 1


def logprobs(executor, tokens):
    request = Request(tokens, 0, logprobs=Logprobs(prompt_start=FIRST + 1))
    pages = list(range(CHUNK // 16 * len(executor.plan.caches)))
    seq = ScheduledSequence(0, 0, CHUNK, pages, score_from=FIRST, scored=SCORED)
    executor.forward(Step([NewSequence(0, request, 0, [], 0)], [seq]))
    executor.sample({})()
    logits = executor.logits[:SCORED] - executor.logits[:SCORED].max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("quantizations", nargs="+")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()

    folder = find_model(args.model)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(read_text(args.text)).ids
    if len(tokens) < args.chunks * CHUNK:
        parser.error(f"{args.text} has {len(tokens)} tokens, too few for {args.chunks} chunks")
    chunks = np.reshape(tokens[: args.chunks * CHUNK], (-1, CHUNK))
    base = None
    print(f"{'weights':8}{'MB':>8}{'perplexity':>12}{'mean KL':>10}{'same top':>10}")
    for name in ["auto", *args.quantizations]:
        settings = settings_from({"model_path": args.model, "quantization": name})
        executor = load_backend(settings, folder, None, np.zeros(1, np.uint64))
        found = np.vstack([logprobs(executor, chunk.tolist()) for chunk in chunks])
        size = weight_bytes(executor.program, executor.scheme)
        executor.close()
        base = found if base is None else base
        perplexity = np.exp(-found[np.arange(len(found)), chunks[:, FIRST + 1 :].ravel()].mean())
        divergence = np.mean(
            [np.exp(p) * (p > -16) @ (p - q) for p, q in zip(base, found, strict=True)]
        )
        same = (found.argmax(-1) == base.argmax(-1)).mean()
        print(f"{name:8}{size / 1e6:8.1f}{perplexity:12.3f}{divergence:10.5f}{same:10.1%}")


if __name__ == "__main__":
    main()
