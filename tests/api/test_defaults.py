"""A request's fields and a model's defaults are applied or named, and a cut reply is an error."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, events, wait_until

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
HI = [{"role": "user", "content": "Hi"}]
END_OF_TURN, NEWLINE, A, B = 2, 198, 81, 82


@pytest.fixture(scope="module")
def base_model(tiny_llama, tmp_path_factory):
    """Its end token is not ChatML's, and it has many defaults."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("base") / "model")
    defaults = {"presence_penalty": 2, "frequency_penalty": 2, "no_repeat_ngram_size": 3}
    defaults |= {"suppress_tokens": list(range(100, 49152)), "stop_strings": ["bb"]}
    for name, changes in {
        "config.json": {"eos_token_id": 0},
        "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
        "generation_config.json": {"eos_token_id": 0, "num_beams": 1} | defaults,
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    with Server(folder, "--chat-template", "chatml", "--cpu-threads", 1) as server:
        yield server


def choice(server, **options):
    body = {"prompt": "Hi", "temperature": 0, "return_token_ids": True} | options
    return server.post(TEXT, **body)["choices"][0]


def test_a_models_penalties_are_defaults(base_model):
    def ids(**options):
        return choice(base_model, ignore_eos=True, **options)["token_ids"]

    assert ids() == ids(presence_penalty=2, frequency_penalty=2)
    assert ids() != ids(presence_penalty=0, frequency_penalty=0)


def test_a_models_suppressed_tokens_and_stop_strings_are_defaults(base_model):
    assert max(choice(base_model, ignore_eos=True, temperature=1, seed=0)["token_ids"]) < 100
    assert choice(base_model, logit_bias={500: 100})["token_ids"] == [500] * 16
    assert choice(base_model, logit_bias={B: 100})["matched_stop"] == "bb"
    assert choice(base_model, logit_bias={B: 100}, stop="a")["text"] == "b" * 16


def test_a_default_that_is_not_applied_is_named(base_model):
    (line,) = [line for line in base_model.log.splitlines() if "generation_config.json" in line]
    assert line.endswith(": 'no_repeat_ngram_size'.")


def test_a_built_in_template_brings_its_end_of_turn(base_model):
    reply = base_model.post(CHAT, messages=HI, max_tokens=9, logit_bias={END_OF_TURN: 100})
    assert reply["choices"][0]["matched_stop"] == END_OF_TURN


@pytest.mark.parametrize(("stop", "kept"), [("\n", 10), ("\n\n", 9)])
def test_stop_strings_wait_for_min_tokens(server, stop, kept):
    ended = choice(server, logit_bias={NEWLINE: 100}, stop=stop, min_tokens=10)
    assert (len(ended["token_ids"]), ended["text"]) == (11, "\n" * kept)


def test_parts_of_characters_have_keys_of_their_own(server):
    parts = server.post("/tokenize", prompt="汉字龘𓀀éあ한")["tokens"]
    biases = dict.fromkeys(parts, 100)
    scores = choice(server, logit_bias=biases, logprobs=10, max_tokens=2)["logprobs"]
    assert [len(top) for top in scores["top_logprobs"]] == [10, 10]
    assert scores["tokens"][0] in scores["top_logprobs"][0]
    echoed = choice(server, prompt="汉", echo=True, logprobs=0, max_tokens=0)["logprobs"]["tokens"]
    assert "".join(echoed).replace("bytes:", "") == r"\xe6\xb1\x89"


@pytest.mark.parametrize("option", ["temperature", "max_new_tokens"])
def test_an_option_outside_sampling_params_is_refused(server, option):
    reply = server.http.post(NATIVE, json={"text": "Hi", option: 0})
    assert (reply.status_code, reply.json()["param"]) == (400, option)
    assert "go in sampling_params" in reply.json()["message"]


def objects_in(value, path=""):
    """Each object of a body that has fields of ours, with its path."""
    if isinstance(value, dict):
        yield path, value
        for key, item in value.items():
            yield from objects_in(item, f"{path}{key}.")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from objects_in(item, f"{path[:-1]}[{index}].")


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    NATIVE: {"text": ["a"], "sampling_params": [{"max_new_tokens": 0}]},
    TEXT: {"prompt": "a", "stream_options": {}, "response_format": {"type": "text"}},
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [CALL]},
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "max_tokens": 0,
    },
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"rid": "none"},
}


@pytest.mark.parametrize("route", BODIES)
def test_a_field_that_nobody_has_seen_is_named_at_any_depth(server, route):
    body = BODIES[route]
    for path, part in list(objects_in(body)):
        part["novelty"] = False
        reply = server.http.post(route, json=body)
        part["novelty"] = None  # which asks for nothing
        assert (reply.status_code, reply.json().get("param")) == (400, f"{path}novelty")
        assert server.http.post(route, json=body).status_code == 200
        del part["novelty"]


def test_a_reply_can_be_sent_back_with_fields_that_change_nothing(server):
    client, options = server.openai(), {"model": "m", "max_tokens": 2, "temperature": 0}
    said = client.chat.completions.parse(messages=HI, **options | {"logit_bias": {2: 100}})
    messages = [*HI, said.choices[0].message.model_dump(), *HI]
    plain = client.chat.completions.create(messages=messages, **options)
    options |= {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}
    assert client.chat.completions.create(messages=messages, **options).choices == plain.choices


def test_an_adapter_that_is_not_there_is_not_the_base_model(server):
    reply = server.http.post(TEXT, json={"prompt": "Hi", "model": "acme/tiny:sql-adapter"})
    assert (reply.status_code, reply.json()["param"]) == (404, "model")


def test_prompt_cache_keys_keep_prefixes_apart(server):
    def cached(key):
        body = {"messages": [{"role": "user", "content": "keyed " * 40}], "max_tokens": 1}
        return server.post(CHAT, **body, prompt_cache_key=key)["usage"]["prompt_tokens_details"]

    assert [cached(key)["cached_tokens"] > 0 for key in "aba"] == [False, False, True]


def test_requests_that_ctrl_c_cuts_are_errors(tiny_llama):
    long = {"max_tokens": 8000, "ignore_eos": True}
    native = {"text": "Hi", "sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}
    bodies = [(CHAT, {"messages": HI} | long), (TEXT, {"prompt": "Hi"} | long), (NATIVE, native)]
    with Server(tiny_llama) as server, ThreadPoolExecutor(6) as pool:
        server.worker.suspend()
        whole, streamed = (
            [pool.submit(server.http.post, r, json=b | {"stream": stream}) for r, b in bodies]
            for stream in (False, True)
        )
        wait_until(lambda: server.http.get("/get_load").json()[0]["num_reqs"] == 6)
        server.process.send_signal(signal.SIGINT)
        assert [reply.result().status_code for reply in whole] == [503] * 3
        for reply in streamed:
            assert events(reply.result().text.split("\n"))[-1]["code"] == 503
