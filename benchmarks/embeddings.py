"""Times embedding over HTTP beside sentence-transformers, ONNX Runtime and OpenVINO, in turns.

    python -m benchmarks.embeddings MODEL [--onnx model.onnx] [--texts 1024] [flags for the server]

The texts are paragraphs of Python's language reference, of any length that the model takes. The
others get all of them in one call, in this process, and sort them into batches of 32. The server
gets them unsorted, 32 in a request, from four clients. All weights are float32, unless a flag says
otherwise. `--onnx` needs `pip install onnxruntime openvino`, and a model that pools by the mean.
"""

import argparse
import base64
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.support.server import Server

BATCH, CLIENTS = 32, 4


def paragraphs(model, count, prose):
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    texts = sorted(text for text in found if len(text) >= 20)
    if prose:
        texts = [t for t in texts if sum(c.isalpha() or c == " " for c in t) > 0.9 * len(t)]
    random.Random(0).shuffle(texts)
    lengths = map(len, model.tokenizer(texts, verbose=False)["input_ids"])
    fitting = [(t, n) for t, n in zip(texts, lengths, strict=True) if n <= model.max_seq_length]
    return map(list, zip(*fitting[:count], strict=True))


def batches(items):
    return [items[first : first + BATCH] for first in range(0, len(items), BATCH)]


def over_http(server):
    def ask(texts):
        data = server.post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
        return [np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in data]

    def embed(texts):
        with ThreadPoolExecutor(CLIENTS) as clients:
            return np.concatenate(list(clients.map(ask, batches(texts))))

    return embed


def with_runtime(tokenizer, run):
    """What sentence-transformers does around such a back end, without its trips through torch."""

    def embed(texts):
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for batch in batches(order):
            inputs = dict(tokenizer([texts[i] for i in batch], padding=True, return_tensors="np"))
            mask = inputs["attention_mask"].astype(np.float32)
            vectors.append(np.einsum("bt,btd->bd", mask / mask.sum(1)[:, None], run(inputs)))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def runtimes(path, tokenizer):
    import onnxruntime
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {
        "ONNX Runtime": with_runtime(tokenizer, lambda inputs: session.run(None, inputs)[0]),
        "OpenVINO": with_runtime(tokenizer, lambda inputs: compiled(inputs)[0]),
    }


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--onnx", help="the same model as an ONNX file")
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--prose", action="store_true", help="leave out code and tables")
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    model = SentenceTransformer(options.model, device="cpu")
    texts, lengths = paragraphs(model, options.texts, options.prose)
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens; {sum(lengths):,} in all")
    by_size = [n for _, n in sorted(zip(texts, lengths, strict=True), key=lambda t: -len(t[0]))]
    print(f"With padding, the others compute {sum(len(b) * max(b) for b in batches(by_size)):,}.")

    with Server(options.model, "--dtype", "float32", *flags) as server:
        engines = {"sentence-transformers": model.encode}
        engines |= runtimes(options.onnx, model.tokenizer) if options.onnx else {}
        engines["Ferrule over HTTP"] = over_http(server)
        seconds, vectors = {name: [] for name in engines}, {}
        for embed in engines.values():
            embed(texts[:BATCH])
        for _ in range(options.rounds):
            for name, embed in engines.items():
                time.sleep(0.2)  # until the last one's threads have stopped spinning
                began = time.perf_counter()
                vectors[name] = unit(embed(texts))
                seconds[name].append(time.perf_counter() - began)

    print(f"{'':<24}{'texts/s':>9}{'tokens/s':>10}{'ratio':>7}{'least cosine':>14}")
    for name, times in seconds.items():
        took, ratio = median(times), median(seconds["sentence-transformers"]) / median(times)
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        rates = f"{len(texts) / took:>9.0f}{sum(lengths) / took:>10,.0f}"
        print(f"{name:<24}{rates}{ratio:>7.2f}{cosine:>14.6f}")


if __name__ == "__main__":
    main()
