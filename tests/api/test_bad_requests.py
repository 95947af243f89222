"""Each kind of bad request gets a 4xx that names its field, in a body that every client reads."""

import json
import socket

import pytest

from ferrule.engine import limits
from ferrule.engine.input.unknown_fields import UNSUPPORTED

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
VOCAB = 49152
USUAL = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    NATIVE: {"text": "Hi"},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    body = reply.json()
    assert (body["object"], body["code"]) == ("error", status)
    assert body["message"] == body["error"]["message"]
    assert body["param"] == body["error"]["param"]
    assert len(body["message"]) < 600
    return body


@pytest.mark.parametrize("route", [CHAT, TEXT, NATIVE])
@pytest.mark.parametrize(
    ("option", "values"),
    {
        "logit_bias": [{VOCAB: -100}, {-1: 1}, {"x": 1}, {"٣": 1}, {1: "x"}, {1: 1e31}, [1]],
        "stop_token_ids": [[VOCAB], [-1], [True], [1] * (limits.MAX_STOP_TOKENS + 1)],
        "temperature": [-1, float("nan"), float("inf"), "hot", True, 10**400],
        "top_p": [-0.1, 1.5],
        "top_k": [-2, 1.5, 2**63],
        "min_p": [-0.1, 2],
        "presence_penalty": [2.1],
        "frequency_penalty": [-2.1],
        "repetition_penalty": [0, 2.1],
        "n": [0, 10**9],
        "stop": [5, ["x"] * 33, "x" * 1025],
        "regex": ["(ab", 5],
        "ebnf": ["root ::= missing", "no rules"],
        "json_schema": ["{", '{"type": "strng"}', {"type": "integer", "minimum": "x"}],
        "structural_tag": ['{"structures": 1}'],
    }.items(),
)
def test_a_bad_option_is_named_before_the_stream_opens(server, route, option, values):
    for value in values:
        options = {"sampling_params": {option: value}} if route == NATIVE else {option: value}
        body = json.dumps(USUAL[route] | options | {"stream": True})
        assert option in refusal(server.http.post(route, content=body))["param"], value


@pytest.mark.parametrize(
    ("route", "change", "field"),
    [
        (TEXT, {"prompt": [1, VOCAB]}, "prompt[1]"),
        (TEXT, {"prompt": [[1], [2, -1]]}, "prompt[1][1]"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt[1]"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": "cut \ud83d"}, "prompt"),
        (TEXT, {"prompt": [1] * 257}, "prompt"),
        (TEXT, {"prompt": "a" * 5_000_000}, "prompt"),
        (TEXT, {"prompt": ["a"] * 4097}, "prompt"),
        (TEXT, {"prompt": [1] * 250, "max_tokens": 7}, "max_tokens"),
        (TEXT, {"prompt": [1] * 256, "max_tokens": None}, "max_tokens"),
        (TEXT, {"prompt": ["a"] * 100, "n": 100}, None),
        (TEXT, {"n": 4096, "logit_bias": dict.fromkeys(range(5000), 1)}, None),
        (TEXT, {"n": 4096, "logprobs": 128, "max_tokens": 200}, None),
        (TEXT, {"min_tokens": 2}, "min_tokens"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"logprobs": 129}, "logprobs"),
        (TEXT, {"priority": 2**63}, "priority"),
        (TEXT, {"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf"),
        (TEXT, {"unknown": nested(65)}, "unknown"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "king"}]}, "messages[0].role"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
        (CHAT, {"max_completion_tokens": 256}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"input_ids": [VOCAB]}, "input_ids[0]"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "parameters": {"type": "strng"}}}]},
            "tools[0].function.parameters",
        ),
        (NATIVE, {"text": None}, "text"),
        (NATIVE, {"input_ids": [1]}, "text"),
        (NATIVE, {"text": None, "input_ids": [-7]}, "input_ids[0]"),
        (NATIVE, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
        (NATIVE, {"sampling_params": [{}, {}]}, "sampling_params"),
        (NATIVE, {"sampling_params": {"max_new_tokens": 256}}, "max_new_tokens"),
        (NATIVE, {"sampling_params": {"sampling_seed": -(2**63) - 1}}, "sampling_seed"),
        (NATIVE, {"return_logprob": True, "token_ids_logprob": [VOCAB]}, "token_ids_logprob[0]"),
        (NATIVE, {"return_logprob": True, "logprob_start_len": 9}, "logprob_start_len"),
        ("/detokenize", {"tokens": [[1], [VOCAB]]}, "tokens[1][0]"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a" * (limits.MAX_TOKENIZE_LENGTH + 1)}, "prompt"),
        ("/abort_request", {}, "rid"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(server, route, change, field):
    body = json.dumps(USUAL.get(route, {}) | change)
    assert refusal(server.http.post(route, content=body))["param"] == field


def test_a_token_id_past_the_vocabulary_gives_the_range_and_the_last_id_works(server):
    reply = server.http.post(CHAT, json=USUAL[CHAT] | {"logit_bias": {VOCAB: -100}})
    assert f"from 0 to {VOCAB - 1}" in refusal(reply)["message"]
    server.post(CHAT, **USUAL[CHAT], logit_bias={VOCAB - 1: -100})


def test_tool_schemas_are_checked_to_the_deepest_level_and_limited_in_size(server):
    def refused(*schemas):
        tools = [{"function": {"name": f"f{i}", "parameters": s}} for i, s in enumerate(schemas)]
        return refusal(server.http.post(CHAT, json=USUAL[CHAT] | {"tools": tools}))

    deep = {"type": "strng"}
    for _ in range(limits.MAX_JSON_DEPTH - 5):
        deep = {"not": deep}
    assert "not a valid JSON Schema" in refused(deep)["message"]
    assert refused({"title": "x" * 70_000})["param"] == "tools[0].function.parameters"
    assert refused(*[{"title": "x" * 60_000}] * 9)["param"] == "tools[8].function.parameters"


def test_a_grammar_that_reaches_a_dead_end_fails_its_request(server):
    body = {"prompt": "Hi", "regex": "a\\x04"}  # the vocabulary has no token for that byte
    assert "cannot go on" in refusal(server.http.post(TEXT, json=body))["message"]
    assert "cannot go on" in server.post(TEXT, **body, stream=True)[-1]["error"]["message"]


def test_a_wrong_choice_lists_the_right_ones_whatever_it_says(server):
    odd = "x` - at `$.nowhere[9]`"
    for change, choice in (({"messages": [{"role": odd}]}, "user"), ({"tool_choice": odd}, "none")):
        message = refusal(server.http.post(CHAT, json=USUAL[CHAT] | change))["message"]
        assert choice in message.partition("Use one of:")[2]


def test_unsupported_options_are_refused_by_name(server):
    for name in UNSUPPORTED.keys() - {"suffix"}:
        assert refusal(server.http.post(TEXT, json=USUAL[TEXT] | {name: 3}))["param"] == name
    body = {"text": "Hi", "sampling_params": [{"lora_path": "a"}]}
    assert refusal(server.http.post(NATIVE, json=body))["param"] == "sampling_params[0].lora_path"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": [', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "Fran\xe7e"}', "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b'{"prompt": "a", "n": %s}' % (b"1" * 5000), "not valid JSON"),
        (b'{"prompt":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"prompt": [' + b"[]," * limits.MAX_JSON_BRACKETS + b"[]]}", "brackets"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body(server, body, cause):
    assert cause in refusal(server.http.post(TEXT, content=body))["message"]


def test_a_bom_and_any_content_type_are_ordinary(server):
    body = b'\xef\xbb\xbf{\r\n"prompt": "Hi", "max_tokens": 1}\r\n'
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert server.http.post(TEXT, content=body, headers=headers).status_code == 200


def test_a_huge_body_is_refused_with_or_without_a_length(server):
    piece = b" " * (limits.MAX_BODY_BYTES // 2 + 1)
    refusal(server.http.post(TEXT, content=piece * 2), 413)
    refusal(server.http.post(TEXT, content=iter([piece] * 2)), 413)


def test_unknown_routes_methods_and_models(server):
    assert "/v1/moderations" in refusal(server.http.post("/v1/moderations"), 404)["message"]
    wrong_method = server.http.get(CHAT)
    refusal(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    assert refusal(server.http.get("/v1/models/x"), 404)["error"]["code"] == "model_not_found"
    assert refusal(server.http.get("/flush_cache?timeout=nan"))["param"] == "timeout"


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as wire:
        wire.sendall(data)
        head, _, body = wire.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def test_broken_http_gets_an_error_body_too(server):
    assert exchange(server.port, b"hello\r\n\r\n")[1]["code"] == 400
    endless = b"GET /health HTTP/1.1\r\nx: ".ljust(limits.MAX_HEAD_BYTES + 1, b"a")
    assert exchange(server.port, endless)[1]["code"] == 431


def test_an_offer_of_http2_is_declined_and_the_body_still_read(server):
    body = b'{"prompt": " the"}'
    head = b"POST /tokenize HTTP/1.1\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\n"
    status, reply = exchange(server.port, head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
    assert (status, reply["tokens"]) == (200, [260])


def test_a_batch_cannot_multiply_its_biases_without_bound(server):
    biases = dict.fromkeys(map(str, range(4000)), 1)
    reply = server.http.post("/v1/completions", json={"prompt": ["a"] * 300, "logit_bias": biases})
    assert reply.status_code == 400
    assert "biases and stop tokens" in reply.json()["message"]
