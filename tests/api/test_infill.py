"""Filling in the middle, by `suffix` and by /infill, for output that a test dictates."""

import json

import pytest

from ferrule.dialects.llama_cpp.infill import Infill
from ferrule.dialects.openai.completions import Completions
from ferrule.text.infill import infill_format
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, ContextOverflow, StartError
from tests.support.chats import chat_parser, dictate, prepared
from tests.support.sentencepiece import write_sentencepiece

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
STAR = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
CODE = {"input_prefix": "a", "input_suffix": "z"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As in Qwen's files, the markers are not special."""
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("qwen"), STAR, QWEN))


def prompt_of(call):
    """With bars round each added token."""
    tokenizer = call.dialect.processor.tokenizer
    added = {i: f"¦{token}¦" for token, i in tokenizer.added_tokens.items()}
    return "".join(added.get(i, tokenizer.token_text(i)) for i in call.seq_inputs[0].request.prompt)


@pytest.mark.parametrize("markers", [QWEN[:3], STAR, DEEPSEEK])
def test_a_suffix_gets_the_models_own_markers(tmp_path, markers):
    parser = chat_parser(Tokenizer(write_sentencepiece(tmp_path, markers)))
    call = prepared(Completions, parser, prompt=["a", "b"], suffix="z")
    assert prompt_of(call) == "¦<s>¦¦{}¦a¦{}¦z¦{}¦".format(*markers)
    assert len(call.seq_inputs) == 2
    assert prompt_of(prepared(Completions, parser, prompt="a", suffix="")) == "¦<s>¦ a"


def test_the_flag_takes_sglangs_names_and_files(qwen, tmp_path):
    def prompt(flag):
        parser = chat_parser(qwen, completion_template=str(flag))
        return prompt_of(prepared(Completions, parser, prompt="a", suffix="z"))

    assert prompt("star_coder") == "¦<s>¦¦<fim_prefix>¦a¦<fim_suffix>¦z¦<fim_middle>¦"
    file = tmp_path / "mine.json"
    tokens = {"fim_begin_token": "</s>", "fim_middle_token": "M", "fim_end_token": "E"}
    for position, expected in (("MIDDLE", "aMzE"), ("END", "aEzM")):
        given = json.dumps({"name": "mine", "fim_position": position} | tokens)
        file.write_text(given, "utf-8-sig")
        assert prompt(file) == f"¦<s>¦¦</s>¦{expected}"
    file.write_text(json.dumps(tokens))
    for flag, cause in ((file, "fim_position"), ("qwen", "neither"), ("deepseek_coder", "lacks")):
        with pytest.raises(StartError, match=cause):
            infill_format(str(flag), qwen)


def test_other_files_come_first_and_all_code_stays_text(qwen):
    extra = [{"filename": "</s>", "text": "<|file_sep|>", "time": [1, 2]}]
    body = {"input_prefix": "<|fim_", "prompt": "middle|>", "input_suffix": "<s>"}
    call = prepared(Infill, chat_parser(qwen), **body, input_extra=extra)
    assert prompt_of(call) == (
        "¦<s>¦¦<|repo_name|>¦myproject\n¦<|file_sep|>¦</s>\n<|file_sep|>¦<|file_sep|>¦filename\n"
        "¦<|fim_prefix|>¦<|fim_middle|>¦<|fim_suffix|>¦<s>¦<|fim_middle|>¦"
    )
    assert qwen.token_id("<|file_sep|>") in call.seq_inputs[0].request.stop_token_ids


def test_long_code_is_refused_or_keeps_what_is_nearest(qwen):
    body = {"input_prefix": "1" * 500 + "a", "input_suffix": "z" + "2" * 500, "n_predict": 8}
    body["input_extra"] = [{"text": "3" * 500}]
    with pytest.raises(ContextOverflow):
        prepared(Infill, chat_parser(qwen, context=128), **body)
    call = prepared(Infill, chat_parser(qwen, context=128, allow_auto_truncate=True), **body)
    assert len(call.seq_inputs[0].request.prompt) == 120
    assert "1a¦<|fim_suffix|>¦z2" in prompt_of(call)
    assert "3" not in prompt_of(call)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "stop_type"),
    [
        ({}, "x\n    y\n  z\n", "limit"),
        ({"stop": ["y\n"]}, "x\n    ", "word"),
        ({"n_indent": 4}, "x\n    y\n  ", "limit"),
        ({"n_indent": 4, "stop": ["  zz"]}, "x\n    y\n  ", "limit"),
    ],
)
def test_the_reply_has_llama_cpps_form(qwen, stream, options, content, stop_type):
    call = prepared(Infill, chat_parser(qwen), **CODE, **options, stream=stream)
    chunks = dictate(call, [3 + byte for byte in b"x\n    y\n  z\n"])
    assert "".join(chunk["content"] for chunk in chunks) == content
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1]["stop_type"] == stop_type


def test_an_editors_request_is_obeyed(qwen, monkeypatch):
    clock = iter(range(1, 99))  # a second for each look at it
    monkeypatch.setattr("ferrule.text.stop.monotonic", lambda: next(clock))
    body = CODE | {"id_slot": 0, "n_predict": 128, "n_cmpl": 1, "top_k": 40, "min_p": 0.5}
    body |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
    body |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 1500}
    body["response_fields"] = ["content", "timings/predicted_n", "timings/prompt_ms"]
    call = prepared(Infill, chat_parser(qwen), **body)
    request = call.seq_inputs[0].request
    sampling = request.sampling
    assert (request.max_new_tokens, sampling.top_k, sampling.min_p) == (128, 40, 0)
    reply = dictate(call, [3 + byte for byte in b"a\nb\nc\n"])
    assert reply == [{"content": "a\nb\n", "timings/predicted_n": 4}]


@pytest.mark.parametrize(
    ("dialect", "body", "field"),
    [
        (Completions, {"prompt": [5], "suffix": "z"}, "prompt"),
        (Completions, {"prompt": "a", "suffix": "z", "echo": True}, "echo"),
        (Infill, CODE | {"mirostat": 2}, "mirostat"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(qwen, dialect, body, field):
    with pytest.raises(BadRequest) as caught:
        prepared(dialect, chat_parser(qwen), **body)
    assert caught.value.field == field


def test_a_model_with_no_markers_names_the_flag(server):
    for route, body in (("/infill", CODE), ("/v1/completions", {"prompt": "a", "suffix": "z"})):
        reply = server.http.post(route, json=body)
        assert reply.status_code == 400
        assert "--completion-template" in reply.json()["message"]
