"""Options and messages in the forms that apps really send."""

import pytest

from ferrule.dialects.openai.chat import ChatCompletions
from ferrule.dialects.openai.completions import Completions
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest
from tests.support.chats import chat_parser, chat_prompt, dictate, prepared
from tests.support.sentencepiece import write_sentencepiece

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}|{% endfor %}"
    "{{ enable_thinking }}"
)


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apps")
    return chat_parser(
        Tokenizer(write_sentencepiece(folder, ["<reponame>"], chat_template=TEMPLATE))
    )


def spelled(text):
    return [3 + byte for byte in text.encode()]  # the tokens <0x00> to <0xFF>


def completion(parser, token_ids, **body):
    """The text, which must be the same when streamed, and the whole reply's choice."""
    whole, chunks = (
        dictate(prepared(Completions, parser, **{"prompt": "a"} | body, stream=stream), token_ids)
        for stream in (False, True)
    )
    (choice,) = whole[0]["choices"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    if choice["logprobs"]:
        offsets = [n for chunk in chunks for n in chunk["choices"][0]["logprobs"]["text_offset"]]
        assert offsets == choice["logprobs"]["text_offset"]
    return choice


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": QUESTION, "max_tokens": 5000}),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 300}], "stream": True}),
        (TEXT, {"prompt": "a" * 100_000}),
        ("/generate", {"input_ids": [5] * 257}),
    ],
    ids=["answer", "chat", "characters", "ids"],
)
def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(server, route, body):
    error = server.http.post(route, json=body).json()
    assert "This model's maximum context length is 256 tokens" in error["message"]
    assert (error["code"], error["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("options", "text", "matched"),
    [
        ({"stop_regex": r"\d\.\s"}, "a 1. ", r"\d\.\s"),
        ({"stop_regex": ["c", "é"]}, "a 1. é", "é"),
        ({"stop_regex": r"\d\.\s", "min_tokens": 5}, "a 1. é 2. ", r"\d\.\s"),
        ({"stop_regex": "é", "stop": " é 3"}, "a 1. é", "é"),
        ({"stop_regex": "é", "stop": "."}, "a 1", "."),
        ({"stop_regex": "^ "}, "a 1. é 2. c", None),
        ({"stop": ".", "include_stop_str_in_output": True}, "a 1.", "."),
    ],
)
def test_a_stop_regex_ends_the_text_after_its_match(parser, options, text, matched):
    choice = completion(parser, spelled("a 1. é 2. c"), **options)
    assert (choice["text"], choice["matched_stop"]) == (text, matched)


def test_a_regex_sees_no_false_start_in_a_long_text_and_cannot_backtrack(parser):
    text = "b" + "a" * 400 + "!"
    choice = completion(parser, spelled(text + "?"), stop_regex=["^a", "(a+)+b", "a{200}!"])
    assert choice["text"] == text


@pytest.mark.parametrize("pattern", ["(", "a(?=b)", "a{1000}b{1000}c{1000}", r"\pL{1000}"])
def test_a_bad_or_huge_stop_regex_is_refused(parser, pattern):
    with pytest.raises(BadRequest, match=r"^stop_regex: .*RE2"):
        prepared(Completions, parser, prompt="a", stop_regex=pattern)


@pytest.mark.parametrize(
    ("stop", "text"), [("<reponame>", "ab"), ("b<reponame>", "a"), ("x", "abc")]
)
def test_a_special_token_can_be_a_stop_string(parser, stop, text):
    tokens = [*spelled("ab"), parser.tokenizer.token_id("<reponame>"), *spelled("c")]
    assert completion(parser, tokens, stop=stop)["text"] == text


def test_a_request_has_its_own_stream_interval(server):
    body = {"prompt": "Hi", "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    chunks = server.post(TEXT, **body, stream=True, stream_interval=10)
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(sizes) == 24
    assert all(size >= 10 for size in sizes[:-1])


def test_text_offsets_index_the_returned_text(parser, smollm):
    for tokenizer in (parser.tokenizer, Tokenizer(smollm)):
        output = tokenizer.encode("𓀀 the", False)
        body = {"prompt": "𓀀 the", "echo": True, "logprobs": 0}
        choice = completion(chat_parser(tokenizer), output, **body)
        text, logprobs = choice["text"], choice["logprobs"]
        pairs = list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
        assert [n for token, n in pairs if token == " the"] == [1, len(text) - 4]
        assert {text[n] for token, n in pairs if token.startswith("bytes:")} == {"𓀀"}
        assert pairs[0][1] == 0


def test_only_a_new_turn_loses_sentencepieces_first_space(parser):
    def content(**body):
        call = prepared(ChatCompletions, parser, **{"messages": QUESTION} | body)
        return dictate(call, word)[0]["choices"][0]["message"]["content"]

    word = [parser.tokenizer.token_id("▁the")]
    assert content() == "the"
    assert content(continue_final_message=True) == content(regex=" the") == " the"
    assert completion(parser, word)["text"] == " the"


def test_logprobs_are_scaled_by_the_temperature(server):
    def gap(temperature):
        body = {"prompt": "Hi", "max_tokens": 1, "logprobs": 2, "temperature": temperature}
        first, second = server.post(TEXT, **body)["choices"][0]["logprobs"]["top_logprobs"][
            0
        ].values()
        return first - second

    assert gap(0.5) == pytest.approx(2 * gap(1), abs=1e-4)
    assert gap(0) == pytest.approx(gap(1), abs=1e-4)
    assert gap(1) > 1e-3


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "hm", "reasoning_content": ""},
        {"thinking_blocks": [{"type": "thinking", "thinking": "hm", "signature": "s"}]},
        *(
            {
                "content": [
                    part,
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "text", "text": "So"},
                ]
            }
            for part in (
                {"type": "thinking", "thinking": "hm", "signature": "s"},
                {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
                {"type": "reasoning", "text": "hm"},
            )
        ),
    ],
)
def test_reasoning_comes_back_in_any_usual_form(parser, fields):
    ids = chat_prompt(parser, [*QUESTION, {"role": "assistant", "content": "So"} | fields])
    assert parser.tokenizer.decode(ids) == "|Hi|hm|So|"


def test_a_text_part_needs_its_text(parser):
    with pytest.raises(BadRequest, match=r"content\[0\].text: This field is required"):
        chat_prompt(parser, [{"role": "user", "content": [{"type": "text"}]}])


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({"enable_thinking": False}, "False"),
        ({"reasoning": {"effort": "none"}}, "False"),
        ({"reasoning": {"enabled": False}}, "False"),
        ({"reasoning": {"effort": "low"}}, "True"),
        ({"store": True}, ""),
    ],
)
def test_thinking_is_switched_from_the_top_level(parser, options, thinks):
    assert parser.tokenizer.decode(chat_prompt(parser, QUESTION, **options)) == f"|Hi|{thinks}"


def test_a_budget_for_reasoning_is_refused_by_name(parser):
    with pytest.raises(BadRequest, match=r"^reasoning\.max_tokens"):
        chat_prompt(parser, QUESTION, reasoning={"max_tokens": 5})
