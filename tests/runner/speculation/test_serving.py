"""A real model through the whole engine: grammars, stop strings and what it reports."""

import json

import pytest

import ferrule
from tests.support.server import Server

LIST = "apples, pears, plums, figs, dates, limes, melons, grapes, cherries and olives"
SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"type": "array", "items": {"type": "string"}, "maxItems": 10}},
    "required": ["fruit"],
}
CALLS = [
    (f"We sell {LIST}. Again: we sell", {"stop": ["s, lim"], "temperature": 0}),
    (f"We sell {LIST}. Again: we sell", {"regex": "( [a-z]+,){7} done", "sampling_seed": 4}),
    (
        json.dumps({"fruit": LIST.split(", ")}) + " Again: ",
        {"json_schema": json.dumps(SCHEMA), "temperature": 0.5, "sampling_seed": 1},
    ),
]


def answers(model, **options):
    with ferrule.Engine(model_path=str(model), **options) as engine:
        replies = [
            engine.generate(prompt, {"max_new_tokens": 40} | more, return_logprob=True)
            for prompt, more in CALLS
        ]
        return replies, engine.get_server_info()


@pytest.fixture(scope="module")
def plain(smollm):
    return answers(smollm, speculative_algorithm="NONE")[0]


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_replies_are_the_same_and_tell_of_acceptance(smollm, plain, algorithm):
    draft = {"speculative_draft_model_path": str(smollm)} if algorithm == "STANDALONE" else {}
    tree = {"speculative_num_steps": 4, "speculative_num_draft_tokens": 7}
    replies, info = answers(smollm, speculative_algorithm=algorithm, **draft, **tree)

    for reply, expected in zip(replies, plain, strict=True):
        meta = reply["meta_info"]
        assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["output_ids"])
        for key in ("output_token_logprobs", "finish_reason", "completion_tokens"):
            assert meta[key] == expected["meta_info"][key]
        assert "spec_verify_ct" not in expected["meta_info"]
        assert 0 < meta["spec_accept_rate"] <= 1
    assert replies[0]["meta_info"]["finish_reason"]["matched"] == "s, lim"
    assert info["internal_states"][0]["avg_spec_accept_length"] > 1.5


def test_a_draft_that_is_always_right_shows_so(pairs):
    folder = pairs("ngram").folder
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", folder]
    flags += ["--speculative-draft-model-quantization", "unquant", "--speculative-num-steps", 3]
    rules = {"max_new_tokens": 9, "temperature": 0, "ignore_eos": True}
    with Server(folder, *flags, "--skip-tokenizer-init", "--disable-overlap-schedule") as server:
        reply = server.http.post("/generate", json={"input_ids": [5, 6], "sampling_params": rules})
        gauges = server.metric("spec_accept_length"), server.metric("spec_accept_rate")

    # The prompt's step gives one token, and two more steps give four each.
    meta = reply.json()["meta_info"]
    assert (meta["spec_verify_ct"], meta["spec_accept_length"]) == (2, 4.5)
    assert meta["spec_accept_rate"] == 1
    assert gauges == (4, 1)
