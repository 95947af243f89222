"""Syntaxes that are read off chat templates. The templates are made up, one for each kind."""

import json
import re
from functools import partial

import jsonschema
import pytest

from ferrule.text.detokenizer import Detokenizer
from ferrule.text.grammar import from_json_schema
from ferrule.text.parsers import ModelFormats, Piece, ReplyParser
from ferrule.text.parsers.named import CALL_SYNTAXES
from ferrule.text.parsers.probe import parse_whole
from ferrule.text.parsers.values import argument_types, as_json, is_object
from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest
from tests.support.grammars import Compiler, accepts, wander
from tests.support.sentencepiece import write_sentencepiece

FRAME = """
{%- macro marked(v) -%}
  {%- if v is string -%}<q>{{ v }}<q>
  {%- elif v is mapping -%}
    {{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ marked(x) }}{{ ',' if not loop.last }}
    {%- endfor %}{{ '}' }}
  {%- elif v is sequence -%}[{% for x in v %}{{ marked(x) }}{{ ',' if not loop.last }}{% endfor %}]
  {%- else -%}{{ v | tojson }}{%- endif -%}
{%- endmacro -%}
{{ tools | tojson }}
{%- for m in messages -%}
  <turn>{{ m.role }}
  {%- if m.role != 'assistant' %}<say>{{ m.content }}</s>{% else %}REPLY</s>{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<turn>assistantCUE{% endif -%}
"""
THINKS = "<say>{% if m.thinking %}<mull>{{ m.thinking }}</mull>{% endif %}{{ m.content }}"
EACH = "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}"
PAIRS = "{% for k, v in f.arguments.items() %}PAIR{% endfor %}"
CALLS = {
    "json": '<run>{"tool": "{{ f.name }}", "n": "{{ loop.index }}", '
    '"with": {{ f.arguments | tojson }}}</run>',
    "named": "<run>{{ f.name }}<id>{{ c.id }}<with>{{ f.arguments | tojson }}</run>",
    "tagged": "<run>{{ f.name }}"
    + PAIRS.replace("PAIR", "<arg {{ k }}>\n{{ v if v is string else v | tojson }}\n</arg>")
    + "</run>",
    "marked": "<run>do:{{ f.name }}{{ marked(f.arguments) }}</run>",
    "python": "{{ '<run>[' if loop.first else ', ' }}{{ f.name }}("
    + PAIRS.replace(
        "PAIR", "{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}"
    )
    + "){{ ']</run>' if loop.last }}",
}
CHANNELS = (
    "{% if m.thinking %}<to>self<say>{{ m.thinking }}<over><turn>assistant{% endif %}"
    "{% if m.content %}<to>user<say>{{ m.content }}"
    "{{ '<over><turn>assistant' if m.tool_calls }}{% endif %}"
) + EACH.replace(
    "CALL",
    "<to>tools.{{ f.name }}<say>{{ f.arguments | tojson }}"
    "{{ '<over><turn>assistant' if not loop.last }}",
)


def source(call):
    return FRAME.replace("REPLY", THINKS + EACH.replace("CALL", call)).replace("CUE", "<say>")


SOURCES = {kind: source(call) for kind, call in CALLS.items()}
SOURCES["channels"] = (
    FRAME.replace("REPLY", CHANNELS)
    .replace("CUE", "")
    .replace("{{ m.content }}</s>{% else", "{{ m.content }}<over>{% else")
)
MARKERS = ["<turn>", "<say>", "<mull>", "</mull>", "<run>", "</run>", "<q>", "</arg>", "<to>"]
MARKERS += ["<over>"]
each_kind = pytest.mark.parametrize("kind", SOURCES)

TEXT = "if a < b:\n\tprint(\"x\", 'y\\n')  # </arg> é\n"
TOOLS = {
    "get": None,
    "get_time": {
        "properties": {
            "zone": {"$ref": "#/$defs/zone"},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "at": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
            "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}, "maxItems": 2},
            "exact": {"type": "boolean"},
            "note": {"type": "string", "maxLength": 3},
        },
        "required": ["zone", "code"],
        "$defs": {
            "zone": {"enum": ["utc", "cet"]},
            "row": {"type": "object", "properties": {"on": {"type": "boolean"}}}
            | {"additionalProperties": False},
        },
    },
}
GOOD = ("get_time", {"zone": "utc", "code": "12", "at": None, "exact": True})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tokenizer whose markers are special tokens and one whose are not, with compilers."""
    found = {}
    for way in ("special", "plain"):
        tokenizer = Tokenizer(write_sentencepiece(tmp_path_factory.mktemp(way), **{way: MARKERS}))
        found[way] = tokenizer, Compiler(tokenizer, tokenizer.size, frozenset({2}))
    return found


@pytest.fixture
def load(models, tmp_path):
    def load(text, way="special", *flags):
        """The template's formats, and what its model writes for a message."""
        (tmp_path / "chat.jinja").write_text(text)
        template = ChatTemplate(models[way][0], str(tmp_path / "chat.jinja"))
        render = partial(template.probe, "{}")

        def write(content, calls, thinking=""):
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            listed = [{"id": "abcdefghi", "function": function} for function in functions]
            reply = {"role": "assistant", "content": content, "thinking": thinking}
            question = [{"role": "user", "content": "?"}]
            whole = render([*question, reply | {"tool_calls": listed}], [], {}, False)
            return whole.removeprefix(render(question, [], {}, True)).removesuffix("</s>")

        formats = ModelFormats(models[way][0], text, *flags, render=render, ends=["</s>"])
        return formats, write

    return load


def spelled(tokenizer, text):
    ids = []
    for piece in re.split(f"({'|'.join(MARKERS)})", text):
        bytes_ = [tokenizer.token_id(f"<0x{byte:02X}>") for byte in piece.encode()]
        ids += [tokenizer.token_id(piece)] if piece in MARKERS else bytes_
    return ids


@each_kind
def test_a_reply_comes_back_however_it_is_cut(load, kind):
    formats, write = load(SOURCES[kind])
    calls = [GOOD, ("get", {}), ("get_time", {"note": TEXT, "rows": [{"on": False}], "at": 3})]
    text, form = write("See [1], <this>.", calls, "hm"), formats.reply_format("", tools=TOOLS)
    for chunks in (text, *([text[:cut], text[cut:]] for cut in range(0, len(text), 7))):
        assert parse_whole(form, chunks) == ("hm", "See [1], <this>.", calls)


@each_kind
def test_a_call_that_is_cut_off_is_never_offered_with_other_arguments(load, kind):
    formats, write = load(SOURCES[kind])
    text, form = write("", [GOOD]), formats.reply_format("", tools=TOOLS)
    results = [parse_whole(form, [text[:cut]])[2] for cut in range(len(text) + 1)]
    assert None in results
    assert all(calls in (None, [], [GOOD]) for calls in results)


def test_a_tagged_string_streams(load):
    parser = ReplyParser(load(SOURCES["tagged"])[0].reply_format("", tools=TOOLS))
    started = parser.push('<run>get_time<arg note>a"')
    assert started == [Piece("name", "get_time"), Piece("arguments", '{"note": "a\\"')]


@each_kind
@pytest.mark.parametrize("way", ["special", "plain"])
def test_whatever_a_forced_model_writes_is_valid_calls(load, models, kind, way):
    (tokenizer, compiler), (formats, _) = models[way], load(SOURCES[kind], way)
    form = formats.reply_format("", tools=TOOLS, forced=True)
    names = set()
    for seed in range(8):
        output = wander(compiler, form.grammar, seed, [2, *map(tokenizer.token_id, MARKERS)])
        detokenizer = Detokenizer(tokenizer, [300], keep=form.keep)
        _, content, calls = parse_whole(form, map(detokenizer.push, output))
        assert calls
        assert content == ""
        for name, arguments in calls:
            jsonschema.validate(arguments, TOOLS[name] or {"const": {}})
            names.add(name)
    assert "get_time" in names


@each_kind
@pytest.mark.parametrize("way", ["special", "plain"])
def test_each_tool_choice_allows_what_it_should(load, models, kind, way):
    (tokenizer, compiler), (formats, write) = models[way], load(SOURCES[kind], way)
    bad = ("get_time", GOOD[1] | {"zone": "mars"})
    replies = {
        "call": write("", [GOOD], "hm"),
        "two calls": write("", [GOOD, ("get", {})]),
        "bad call": write("", [bad]),
        "text": write("Well.", []),
        "text, call": write("Well.", [GOOD]),
        "text, bad call": write("Well.", [bad]),
        "number": write("7", [], "hm"),
    }

    def allowed(**options):
        grammar = formats.reply_format("", tools=TOOLS, **options).grammar
        return {n for n, t in replies.items() if accepts(compiler, grammar, spelled(tokenizer, t))}

    integer, strict = from_json_schema({"type": "integer"}, "format"), {"get_time"}
    assert allowed(forced=True, grammar=integer) == {"call", "two calls"}
    assert allowed(forced=True, parallel=False) == {"call"}
    assert allowed(strict=strict, grammar=integer) == {"call", "two calls", "number"}
    assert allowed(strict=strict) == replies.keys() - {"bad call", "text, bad call"}


def test_a_bare_json_call_can_stand_beside_a_json_answer(models):
    tokenizer, compiler = models["special"]
    answer = from_json_schema({"properties": {"name": {"type": "string"}}}, "format")
    formats = ModelFormats(tokenizer, "", "llama3")
    form = formats.reply_format("", tools=TOOLS, grammar=answer)
    for text, calls in (
        ('{"name": "Ann"}', []),
        ('{"name": "get", "parameters": {}}', [("get", {})]),
    ):
        assert accepts(compiler, form.grammar, spelled(tokenizer, text))
        assert parse_whole(form, text) == ("", "" if calls else text, calls)


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder"])
def test_the_most_tools_can_be_forced(models, name):
    tokenizer, compiler = models["plain"]
    described = {"type": "integer", "description": "x" * 600}
    tools = {f"f{n}": {"properties": {f"a{n}": described}} for n in range(512)}
    grammar = ModelFormats(tokenizer, "", name).reply_format("", tools=tools, forced=True).grammar
    compiler.validate(grammar, "tools")
    for key, fits in (("a511", True), ("a510", False)):
        text = CALL_SYNTAXES[name][0].spell([("f511", json.dumps({key: 1}))])
        assert accepts(compiler, grammar, spelled(tokenizer, text)) == fits


@pytest.mark.parametrize("name", [name for name, known in CALL_SYNTAXES.items() if known])
def test_a_named_syntax_reads_what_it_spells(models, name):
    form = ModelFormats(models["plain"][0], "", name).reply_format("", tools=TOOLS)
    text = CALL_SYNTAXES[name][0].spell([(GOOD[0], json.dumps(GOOD[1]))])
    assert parse_whole(form, text) == ("", "", [GOOD])


def test_calls_that_do_not_read_back_are_refused_until_a_flag_is_set(load, caplog):
    lossy = source(CALLS["tagged"].replace("v if v is string", "v | e if v is string"))
    formats, _ = load(lossy)
    assert formats.reply_format("").thinking == "optional"
    assert "--tool-call-parser" in caplog.text
    with pytest.raises(BadRequest, match="--tool-call-parser"):
        formats.reply_format("", tools=TOOLS)
    assert load(lossy, "special", "glm")[0].reply_format("", tools=TOOLS).calls


@pytest.mark.parametrize(
    ("start", "text"),
    [
        ("Use <|tool_call|>: {{ tools }}", '<|tool_call|>[{"name": "get", "arguments": {}}]'),
        ("Use <|tool_call|>: {{ tools }}", '<tool_call>[{"arguments": {}, "name": "get"}]'),
        ("", '<tool_call>{"name": "get", "arguments": {}}</tool_call>'),
    ],
)
def test_a_template_that_cannot_write_a_call(load, start, text):
    formats, _ = load(start + "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    assert formats.template_shows_tools == bool(start)
    assert parse_whole(formats.reply_format("", tools=TOOLS), text) == ("", "", [("get", {})])


def test_the_template_is_not_probed_at_the_start(models):
    ModelFormats(models["plain"][0], "", render=lambda *_: pytest.fail("It was rendered."))


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("{'a': [True, None], 'b': 'it\\'s \"x\"\\n'}", {"a": [True, None], "b": 'it\'s "x"\n'}),
        ("{a:<q>True, b:'<q>,c d:[1.5]}", {"a": "True, b:'", "c d": [1.5]}),
        ("'\\x41\\d'", "A\\d"),
    ],
)
def test_literals_become_json(literal, value):
    assert json.loads(as_json(literal, "<q>")) == value


@pytest.mark.parametrize("text", ["NaN", "1e999", "'a", '"\\ud800"', "f(1)", "[1"])
def test_what_has_no_json_is_no_literal(text):
    assert as_json(text) is None


def test_types_are_found_in_a_schema_whose_references_go_round():
    names, circle = [f"p{n}" for n in range(1000)], {"$ref": "#/$defs/circle"}
    schema = {"$ref": "#", "required": names, "properties": dict.fromkeys(names, circle)}
    schema["$defs"] = {"circle": {"anyOf": [circle, circle, {"type": "boolean"}]}}
    assert argument_types(schema) == {name: {"boolean"} for name in names}


@pytest.mark.parametrize("target", [{"type": 5}, {"enum": 5}, {"allOf": 5}, {"anyOf": 5}])
def test_a_reference_to_what_is_no_schema_gives_no_type(target):
    schema = {"properties": {"a": {"$ref": "#/default"}}, "default": target}
    assert argument_types(schema) == {"a": set()}


def test_arguments_that_only_python_could_read_are_no_object():
    assert is_object('{"a": [1e999, "b"]}')
    assert not any(map(is_object, ['{"a": NaN}', '{"a": -Infinity}', '{"a": 1']))


def test_a_forced_schema_whose_references_go_round_is_refused(models):
    formats = ModelFormats(models["plain"][0], "", "qwen3_coder")
    names = [f"p{n}" for n in range(200)]
    schema = {"$ref": "#", "required": names, "properties": {name: {} for name in names}}
    with pytest.raises(BadRequest, match="expand too far"):
        formats.reply_format("", tools={"f": schema}, forced=True)
