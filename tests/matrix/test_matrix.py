"""Every pair of features works together, on real servers."""

import json
import re
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from ferrule.cli.parser import SettingsParser
from tests.matrix.features import DRAFTS, FEATURES, NEEDS, covering_runs, page
from tests.support.checkpoints import with_tokenizer
from tests.support.crowd import crowd, seeded
from tests.support.driver import Driver
from tests.support.families import write_family
from tests.support.fleet import decode_server, prefill_server, sent_to
from tests.support.random_drafts import write_draft
from tests.support.server import Server

RUNS, UNCOVERED = covering_runs()
FAMILIES = {"dense": "qwen3", "MoE": "mixtral", "MLA": "deepseek_v3"}
PATTERN = "[a-z]{1,4}( [a-z]{1,4})*"
PROMPTS = [[5, 6, 7] * 12, [5, 6, 7] * 12 + [9] * 5, [11]]


@pytest.fixture(scope="module")
def models(smollm, tmp_path_factory):
    @cache
    def write(family):
        folder = write_family(tmp_path_factory.mktemp(family), FAMILIES[family], vocab_size=49152)
        return with_tokenizer(folder, smollm)

    return write


def flags_of(run, *features):
    return [word for name in features or run for word in FEATURES[name][run[name]].split()]


def plain_logprobs(folder, run, sequences):
    flags = flags_of(run, "weights", "KV", "executor")
    settings, _ = SettingsParser("serve", "").parse([str(folder), *flags])
    names = ("quantization", "kv_cache_dtype", "executor", "dtype")
    with Driver(folder, **{name: getattr(settings, name) for name in names}) as driver:
        return [driver.score(tokens)[0] for tokens in sequences]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: " ".join(run.values()))
def test_a_covering_run(run, models, tmp_path):
    folder, flags = models(run["family"]), [*flags_of(run), "--cpu-threads", 1]
    if (drafter := run["drafter"]) in DRAFTS:
        draft = folder if drafter == "STANDALONE" else write_draft(tmp_path / "d", folder, drafter)
        flags += ["--speculative-draft-model-path", draft]
    if run["token map"] == "on":
        (tmp_path / "map.json").write_text(json.dumps(list(range(0, 49152, 3))))
        flags += ["--speculative-token-map", tmp_path / "map.json"]
    bodies = [seeded(prompt, 1 + 2 * n, 10) for n, prompt in enumerate(PROMPTS)]
    if run["grammar"] == "on":
        bodies[1]["sampling_params"]["regex"] = PATTERN
    if run["logprobs"] == "on":
        bodies[0] |= {"logprob_start_len": 3, "top_logprobs_num": 2}

    with ExitStack() as stack:
        if apart := run["disaggregation"] == "on":
            prefill = stack.enter_context(prefill_server(folder, *flags, wait=False))
            bodies = [sent_to(prefill.bootstrap_port, body) for body in bodies]
        server = stack.enter_context((decode_server if apart else Server)(folder, *flags))
        if apart:
            prefill.wait_until_ready()
        replies = crowd(server.port, bodies)
        alone = [server.post("/generate", **body) for body in bodies]
        server.wait_until_idle()
        assert server.metric("num_worker_restarts_total") == 0
        assert (server.metric("prefilled_tokens_total") == 0) == apart

    sequences = [prompt + r["output_ids"] for prompt, r in zip(PROMPTS, replies, strict=True)]
    errors = []
    for n, expected in enumerate(plain_logprobs(folder, run, sequences)):
        meta, again = replies[n]["meta_info"], alone[n]["meta_info"]
        keys = ("input_token_logprobs", "output_token_logprobs")
        if run["executor"] == "native":
            assert [meta[key] for key in keys] == [again[key] for key in keys]
        assert ("spec_verify_ct" in meta) == (drafter != "none")
        if "regex" in bodies[n]["sampling_params"]:
            assert re.fullmatch(f"{PATTERN} ?", replies[n]["text"])
        else:
            got = [entry[0] for key in keys for entry in meta[key] if entry[0] is not None]
            assert len(got) == 10 + 32 * ("top_logprobs_num" in bodies[n])
            errors += list(np.abs(got - expected[-len(got) :]))
    assert np.median(errors) < (0.02 if run["TP"] == "2" else 1e-4)


def test_only_pairs_that_lack_what_they_build_on_are_left_out():
    def conflict(choice, other):
        """All that `choice` could build on is another choice of `other`'s feature, or needs one."""
        options = NEEDS.get(choice, ())
        barred = ((o[0] == other[0] and o != other) or conflict(o, other) for o in options)
        return bool(options) and all(barred)

    assert [(a, b) for a, b in UNCOVERED if not (conflict(a, b) or conflict(b, a))] == []


def test_the_docs_table_is_current(pytestconfig):
    assert (pytestconfig.rootpath / "docs/features.md").read_text() == page(), "Run `make docs`."
