"""Shows that a change leaves every token and logprob as it was.

    python -m benchmarks.bits record DIR     before the change
    python -m benchmarks.bits compare DIR    after it; exits 1 if a case differs

The first `record` writes small random checkpoints and the list of cases into DIR, and needs the
test tools. All else uses only Ferrule's documented surface, so any install can run this file.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import ferrule

Json = dict[str, Any]

FORMAT_VERSION = 1
VOCAB = 301
# Longer than attention's block of 256 positions, and ten times the models' sliding window.
LONG_PROMPT = 400
DEFAULTS = {"device": "cpu", "cpu_threads": 1, "skip_tokenizer_init": True, "context_length": 512}
LOGPROBS = [f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top")]


def write_cases(root: Path) -> dict[str, Json]:
    """Writes the checkpoints. A case is Engine's keywords, with paths relative to `root`."""
    from tests.support.checkpoints import write_llama
    from tests.support.families import FAMILIES, write_family
    from tests.support.formats import FORMATS, write_quantized
    from tests.support.random_drafts import write_draft

    cases: dict[str, Json] = {}

    def add(name: str, model: str, **options: object) -> None:
        cases[name] = {"model_path": model, **options}

    write_llama(root / "llama", vocab_size=VOCAB)
    add("family/llama", "llama")
    for family in FAMILIES:
        write_family(root / family, family)
        add(f"family/{family}", family)
    for form in FORMATS:
        write_quantized(root, form)
        add(f"stored/{form}", form)
    for form in ("int8", "int4", "fp8", "mxfp4"):
        add(f"at-load/{form}", "llama", quantization=form)
    add("at-load/fp8 mixtral", "mixtral", quantization="fp8")
    for dtype in ("float16", "float32"):
        add(f"at-load/{dtype}", "llama", dtype=dtype)
    for family in ("gemma3", "deepseek_v3"):
        add(f"fp8-kv/{family}", family, kv_cache_dtype="fp8_e4m3")
    add("chunks/gemma3", "gemma3", chunked_prefill_size=48)
    for kernels in kernel_sets():
        for model in ("gemma3", "ct-mixed"):
            add(f"kernels/{kernels} {model}", model, kernels=kernels)
    for family in ("gemma3", "deepseek_v3"):
        add(f"torch/{family}", family, executor="torch", dtype="float32")
    add("tp/gemma3", "gemma3", tp_size=2)
    add("tp/qwen2", "qwen2", tp_size=3)
    add("dp-attention/deepseek_v3", "deepseek_v3", tp_size=2, attn_dp_size=2)
    add("ep/mixtral", "mixtral", tp_size=2, ep_size=2)
    add("ep/deepep qwen3_moe", "qwen3_moe", tp_size=2, attn_dp_size=2, moe_a2a_backend="deepep")
    proposers = {"EAGLE": "qwen3", "EAGLE3": "llama", "NEXTN": "deepseek_v3"}
    for proposer, family in (proposers | {"STANDALONE": "gemma3", "NGRAM": "mistral"}).items():
        options: Json = {"speculative_algorithm": proposer, "speculative_num_steps": 3}
        if proposer in proposers:
            write_draft(root / proposer, root / family, proposer)
        if proposer != "NGRAM":
            options["speculative_draft_model_path"] = proposer if proposer in proposers else family
        add(f"drafter/{proposer} {family}", family, **options)
    return cases


def kernel_sets() -> list[str]:
    report = subprocess.check_output([sys.executable, "-m", "ferrule.check_env"], text=True)
    (names,) = re.findall(r"^Kernel sets: (.+)", report, re.MULTILINE)
    return str(names).split()


def requests() -> dict[str, Json]:
    rng = random.Random(0)
    long = [3 + int(rng.random() * (VOCAB - 3)) for _ in range(LONG_PROMPT)]
    greedy = {"max_new_tokens": 20, "ignore_eos": True, "temperature": 0}
    sampled = greedy | {"temperature": 0.9, "sampling_seed": 7}
    filtered = sampled | {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}
    scored = {"logprob_start_len": 0}
    return {
        "greedy": {"input_ids": [5, 6, 7] * 9, "sampling_params": greedy} | scored,
        "sampled": {"input_ids": [11, 12], "sampling_params": sampled} | scored,
        "long": {"input_ids": long, "sampling_params": greedy} | scored,
        "cached": {"input_ids": [*long, 8, 9, 10], "sampling_params": filtered},
    }


def run(root: Path, case: Json) -> Json:
    """One request at a time, since the torch executor's bits depend on the batch."""
    options = DEFAULTS | {k: str(root / v) if k.endswith("_path") else v for k, v in case.items()}
    os.environ.pop("FERRULE_KERNELS", None)
    if kernels := options.pop("kernels", None):
        os.environ["FERRULE_KERNELS"] = str(kernels)
    found = {}
    try:
        with ferrule.Engine(**options) as engine:
            for name, body in requests().items():
                reply = engine.generate(**body, return_logprob=True, top_logprobs_num=2)
                meta = reply["meta_info"]
                found[f"{name} tokens"] = reply["output_ids"]
                found[f"{name} hit the cache"] = meta["cached_tokens"] > 0
                found |= {f"{name} {key}": meta[key] for key in LOGPROBS if key in meta}
    except ferrule.FerruleError as error:
        return {"error": str(error)}
    if not found["cached hit the cache"]:
        return {"error": "The second long prompt missed the prefix cache."}
    return dict(json.loads(json.dumps(found)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("dir", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--jobs", type=int, default=2, help="cases that run at once")
    args = parser.parse_args()
    root, recording = args.dir.resolve(), args.action == "record"
    models, path = root / "models", root / "bits.json"
    if path.exists():
        stored = json.loads(path.read_text())
    elif recording:
        stored = {"version": FORMAT_VERSION, "cases": write_cases(models), "bits": {}}
        path.write_text(json.dumps(stored))
    else:
        parser.error(f"There is no {path}. Run `record` first.")
    if stored["version"] != FORMAT_VERSION:
        parser.error(f"{path} has version {stored['version']}. Record into a new folder.")
    cases = {n: c for n, c in stored["cases"].items() if re.search(args.only, n, re.IGNORECASE)}
    if not cases:
        parser.error(f"No case matches. There are: {', '.join(stored['cases'])}")

    faults = 0
    with ProcessPoolExecutor(args.jobs) as pool:
        for name, found in zip(cases, pool.map(partial(run, models), cases.values()), strict=True):
            fault = found.get("error")
            if recording and not fault:
                stored["bits"][name] = found
            elif not fault:
                fault = difference(stored["bits"].get(name), found)
            if fault:
                faults += 1
                print(f"{name}: {fault}", flush=True)
    if recording:
        path.write_text(json.dumps(stored))
    print(f"{len(cases) - faults} of {len(cases)} cases {'recorded' if recording else 'equal'}")
    return int(faults > 0)


def difference(expected: Json | None, found: Json) -> str:
    if expected is None:
        return "was never recorded"
    keys = [key for key in expected | found if expected.get(key) != found.get(key)]
    return f"differs in {', '.join(keys)}" if keys else ""


if __name__ == "__main__":
    sys.exit(main())
