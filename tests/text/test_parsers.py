import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.text.detokenizer import Detokenizer
from ferrule.text.grammar import from_regex
from ferrule.text.parsers import ModelFormats, Piece, ReplyParser
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, StartError
from tests.support.grammars import Compiler, accepts, wander
from tests.support.sentencepiece import write_sentencepiece

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
STYLES = [  # a parser, and what its model writes: before the calls, a call, between two, after
    ("qwen25", "", f"<tool_call>\n{OBJECT}\n</tool_call>", "\n", ""),
    ("llama3", "<|python_tag|>", OBJECT.replace("arguments", "parameters"), "; ", ""),
    ("mistral", "[TOOL_CALLS] [", OBJECT, ", ", "]"),
    ("mistral", "", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", ""),
    ("deepseekv3", OPEN, f"{BEGIN}function{SEP}NAME\n```json\nARGUMENTS\n```{END}", "\n", CLOSE),
    ("deepseekv31", OPEN, f"{BEGIN}NAME{SEP}ARGUMENTS{END}", "", CLOSE),
]
each_style = pytest.mark.parametrize("style", STYLES, ids=lambda style: style[0])
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
MARKERS += ["[ARGS]", OPEN, CLOSE, BEGIN, SEP, END]
TOOLS = {
    "get": None,
    "get_time": {
        "properties": {"zone": {"$ref": "#/$defs/zone"}},
        "required": ["zone"],
        "$defs": {"zone": {"type": "string", "maxLength": 4}},
    },
}


def write(style, calls):
    _, before, call, between, after = style
    texts = (call.replace("NAME", name).replace("ARGUMENTS", text) for name, text in calls)
    return before + between.join(texts) + after


def parse(form, chunks):
    """The reasoning, the content and the calls that a client would put together."""
    parser, texts, calls = ReplyParser(form), {"reasoning": "", "content": ""}, []
    for piece in [*(piece for chunk in chunks for piece in parser.push(chunk)), *parser.flush()]:
        assert piece.text
        if piece.kind == "name":
            assert piece.call == len(calls)
            calls.append((piece.text, ""))
        elif piece.kind == "arguments":
            calls[piece.call] = (calls[piece.call][0], calls[piece.call][1] + piece.text)
        else:
            texts[piece.kind] += piece.text
    assert parser.calls == len(calls)
    return texts["reasoning"], texts["content"], calls


@pytest.fixture(scope="module")
def read(sentencepiece):
    def read(text, tool="none", reasoning="none", prompt="", **options):
        formats = ModelFormats(sentencepiece, "", tool, reasoning)
        form = formats.reply_format(prompt, tools=TOOLS, **options)
        whole = parse(form, ["".join(text)])
        assert parse(form, text) == whole
        assert parse(form, "".join(text)) == whole  # a character at a time
        return whole

    return read


values = st.recursive(
    st.none() | st.integers() | st.text('a"\\{}[]`<é\n') | st.sampled_from(MARKERS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text('a"}'), inner, max_size=2),
    max_leaves=4,
)
arguments = st.dictionaries(st.sampled_from(["name", "arguments"]), values).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)
some_calls = st.lists(st.tuples(st.sampled_from(list(TOOLS)), arguments), min_size=1, max_size=3)


@each_style
@settings(seeded, max_examples=40)
@given(calls=some_calls, before=st.sampled_from(["", "Let me <see> [1]."]))
def test_calls_come_back_as_written(read, style, calls, before):
    text = f"<think>\nhm\n</think>\n\n{before}{write(style, calls)}\n"
    assert read(text, style[0], "qwen3") == ("hm\n", before, calls)


@each_style
@seeded
@given(data=st.data())
def test_damaged_text_parses_alike_however_it_is_cut_and_stays_whole(read, style, data):
    good = write(style, [("get", '{"a": "b"}')] * 2)
    slices = st.slices(len(good)).map(lambda cut: good[cut.start : cut.stop])
    noise = st.sampled_from([good, *MARKERS, *' \n"\\{}[],:;§'])
    chunks = data.draw(st.lists(slices | noise, max_size=8))
    _, content, calls = read(chunks, style[0], "qwen3", separate_reasoning=False)
    if not calls:
        assert content == "".join(chunks)
    assert (content + "".join(text for _, text in calls)).count("§") == chunks.count("§")


@each_style
def test_a_call_cut_off_anywhere_loses_no_text(read, style):
    written = '{"zone": "a\\"b"}'
    text = write(style, [("get_time", written)])
    start = text.index(written)
    for cut in range(start + len(written) + 1):
        call = ("", "", [("get_time", text[start:cut])])
        assert read(text[:cut], style[0]) == (call if cut > start else ("", text[:cut], []))


@each_style
def test_an_unknown_tool_is_content(read, style):
    text = write(style, [("getaway", "{}")])
    assert read(text, style[0]) == ("", text, [])


@each_style
def test_text_after_calls_is_content(read, style):
    assert read(write(style, [("get", "{}")]) + " Done.", style[0])[1:] == (
        " Done.",
        [("get", "{}")],
    )


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (' {"name": "get", "parameters": {"a": 1}}', [("get", '{"a": 1}')]),
        ('{"arguments": {"a": 1}, "name": "get"}', [("get", '{"a": 1}')]),
        ('{"type": "function", "name": "g\\u0065t", "arguments": {}, "id": 1}', [("get", "{}")]),
        ('{"name": "get", "arguments": "{\\"a\\": 1}"}', [("get", '{"a": 1}')]),
        ('{"name": "get"};{"name":"get"}', [("get", "{}")] * 2),
        ('{"name": "get", "age": 3}', []),
        ('{"name": "get", "arguments": "{\\ud800"}', []),
        ('{"name": ["get"], "arguments": {}}', []),
        ('See {"name": "get", "parameters": {}}', []),
    ],
)
def test_bare_json_is_a_call_only_if_it_has_the_shape(read, text, calls):
    assert read(text, "llama3") == ("", "" if calls else text, calls)


def test_a_broken_call_does_not_swallow_the_next(read):
    broken = '<tool_call>{"oops": [1 </tool_call>'
    assert read(broken + write(STYLES[0], [("get", "{}")]), "qwen") == ("", broken, [("get", "{}")])


def test_without_parallel_calls_a_second_is_dropped(read):
    call = write(STYLES[0], [("get", "{}")])
    assert read(call * 2, "qwen", parallel=False) == ("", "", [("get", "{}")])


def test_content_and_arguments_stream_at_once(sentencepiece):
    parser = ReplyParser(ModelFormats(sentencepiece, "", "qwen").reply_format("", tools=TOOLS))
    assert parser.push("Hi <tool") == [Piece("content", "Hi ")]
    started = parser.push('_call>{"name": "get", "arguments": {"a')
    assert started == [Piece("name", "get"), Piece("arguments", '{"a')]
    assert parser.push("b") == [Piece("arguments", "b")]


@pytest.mark.parametrize(
    ("name", "options", "text", "expected"),
    [
        ("deepseek-r1", {}, "a</think>\n\nb", ("a", "b")),
        ("qwen3-thinking", {}, "<think>\na</thi", ("a</thi", "")),
        ("qwen3", {}, " a</think>b", ("", " a</think>b")),
        ("qwen3", {}, "\n<think>\n\n</think>\n\n<think>", ("", "<think>")),
        ("qwen3", {"prompt": "what is <think>? assistant\n"}, "a", ("", "a")),
        ("deepseek-v3", {"prompt": "<think>\n"}, "a</think>b", ("a", "b")),
        ("deepseek-r1", {"prompt": "<think>\n\n</think>\n\n"}, "a", ("", "a")),
        ("deepseek-r1", {"continued": "It is"}, " so", ("", " so")),
        ("qwen3", {"continued": "<think>It is"}, " so</think>b", (" so", "b")),
        ("qwen3", {"separate_reasoning": False}, "<think>\na</think>", ("", "<think>\na</think>")),
    ],
)
def test_reasoning_is_told_from_content(read, name, options, text, expected):
    assert read(text, reasoning=name, **options)[:2] == expected


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_deepseek_r1_answers_a_tools_result_without_a_thought(sentencepiece, opening):
    template = f"{{# </think> #}}{{% if add_generation_prompt %}}<｜Assistant｜>{opening}"
    formats = ModelFormats(sentencepiece, template + "{% endif %}", "auto", "deepseek-r1")
    after_result = formats.reply_format("42<｜tool▁outputs▁end｜>")
    assert parse(after_result, "It is 42.")[:2] == ("", "It is 42.")
    assert parse(after_result, "<think>a</think>b")[:2] == ("a", "b")
    assert parse(formats.reply_format(f"<｜Assistant｜>{opening}"), "a</think>b")[:2] == ("a", "b")


def test_a_call_ends_reasoning_for_qwen3_only(read):
    call = write(STYLES[0], [("get", "{}")])
    assert read(f"<think>a{call}", "qwen", "qwen3") == ("a", "", [("get", "{}")])
    assert read(f"<think>a{call}", "qwen", "deepseek-r1") == (f"a{call}", "", [])


def test_an_unknown_parser_stops_the_start(sentencepiece):
    with pytest.raises(StartError, match=r"--tool-call-parser novel is not known.*qwen"):
        ModelFormats(sentencepiece, "", "novel")


@pytest.fixture(scope="module", params=["special", "plain"])
def model(request, tmp_path_factory):
    """A tokenizer whose markers are all special tokens, or all ordinary ones, and its compiler."""
    markers = [marker for marker in MARKERS if "▁" not in marker]  # SentencePiece's own sign
    folder = write_sentencepiece(tmp_path_factory.mktemp("model"), **{request.param: markers})
    tokenizer = Tokenizer(folder)
    return tokenizer, Compiler(tokenizer, tokenizer.size, frozenset({2}))


def generate(model, form, seed):
    tokenizer, compiler = model
    output = wander(compiler, form.grammar, seed, [2, *map(tokenizer.token_id, MARKERS[:2])])
    return parse(form, map(Detokenizer(tokenizer, [300], keep=form.keep).push, output))


@pytest.mark.parametrize("name", ["none", "qwen", "llama3", "mistral", "deepseekv3", "deepseekv31"])
@pytest.mark.parametrize(("reasoning", "parallel"), [("qwen3", True), ("deepseek-r1", False)])
def test_whatever_a_forced_model_writes_is_valid_calls(model, name, reasoning, parallel):
    formats = ModelFormats(model[0], "", name, reasoning)
    form = formats.reply_format("", tools=TOOLS, forced=True, parallel=parallel)
    model[1].validate(form.grammar, "tools")
    replies = [generate(model, form, seed) for seed in range(16)]
    for _, content, calls in replies:
        assert calls
        assert content == ""
        for tool, text in calls:
            jsonschema.validate(json.loads(text), TOOLS[tool] or {"const": {}})
    assert any(thought for thought, _, _ in replies)
    assert any(len(calls) > 1 for _, _, calls in replies) == parallel


@each_style
def test_a_forced_model_may_write_calls_as_it_was_trained_to(byte_level, style, compiler):
    form = ModelFormats(byte_level, "", style[0]).reply_format("", tools=TOOLS, forced=True)
    text = write(style, [("get_time", '{"zone": "UTC"}'), ("get", "{}")])
    assert accepts(compiler, form.grammar, byte_level.encode(text))
    assert not accepts(compiler, form.grammar, byte_level.encode(text.replace("zone", "area")))


@pytest.fixture(scope="module")
def compiler(byte_level):
    return Compiler(byte_level, byte_level.size, frozenset({2}))


@pytest.mark.parametrize("reasoning", ["qwen3", "deepseek-r1"])
def test_a_constraint_applies_after_reasoning(model, reasoning):
    formats = ModelFormats(model[0], "", "qwen", reasoning)
    form = formats.reply_format("", grammar=from_regex(" yes|no", "regex"))
    replies = [generate(model, form, seed) for seed in range(16)]
    assert {content for _, content, _ in replies} == {" yes", "no"}
    assert any(thought for thought, _, _ in replies)


def test_parameters_that_are_no_object_cannot_be_forced(sentencepiece):
    with pytest.raises(BadRequest, match="tools: the parameters of 'f'"):
        ModelFormats(sentencepiece, "").reply_format(
            "", tools={"f": {"type": "string"}}, forced=True
        )


@pytest.mark.parametrize("channel", ["commentary", "analysis"])
@pytest.mark.parametrize(
    "header",
    ["<|channel|>{} to=functions.get <|constrain|>json", " to=functions.get<|channel|>{} json"],
)
def test_gpt_oss_calls_in_either_channel(read, channel, header):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = header.format(channel) + '<|message|>{"a": 1}'

    assert read([thought, call], "gpt-oss", "gpt-oss") == ("Hm.", "", [("get", '{"a": 1}')])
    assert read([call], "gpt-oss", "gpt-oss") == ("", "", [("get", '{"a": 1}')])
