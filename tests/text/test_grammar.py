import json

import jsonschema
import numpy as np
import pytest

from ferrule.text.grammar import from_ebnf, from_json_schema, from_regex, from_structural_tag
from ferrule.utils.errors import BadRequest, GrammarError
from tests.support.grammars import Compiler, accepts, allowed, wander

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "kind": {"$ref": "#/$defs/kind"},
        "sizes": {"type": "array", "items": {"enum": [1, 2.5, None]}, "maxItems": 3},
    },
    "required": ["name", "kind"],
    "additionalProperties": False,
    "$defs": {"kind": {"enum": ["é", "b/c", "<|im_end|>"]}},
}
NESTED = 'root ::= list\nlist ::= "[" (item ("," item)*)? "]"\nitem ::= [0-9]+ | list'


@pytest.fixture(scope="module")
def compiler(byte_level):
    return Compiler(byte_level, byte_level.size + 70, frozenset({0, 2}))


@pytest.fixture(scope="module")
def fits(compiler, byte_level):
    return lambda grammar, text: accepts(compiler, grammar, byte_level.encode(text))


def test_any_output_under_a_schema_is_valid(tokenizer):
    compiler = Compiler(tokenizer, tokenizer.size + 70, frozenset({2}))
    grammar = from_json_schema(json.dumps(SCHEMA), "schema")
    compiler.validate(grammar, "schema")
    for seed in range(10):
        output = wander(compiler, grammar, seed)
        assert max(output) < tokenizer.size
        assert tokenizer.special_ids.isdisjoint(output[:-1])
        jsonschema.validate(json.loads(b"".join(map(tokenizer.token_bytes, output[:-1]))), SCHEMA)


def test_a_string_allows_text_and_no_special_or_missing_token(compiler, byte_level):
    matcher = compiler.matcher(from_json_schema({"type": "string"}, "schema"))
    matcher.advance(byte_level.encode('"a'))
    assert matcher.mask().dtype == np.int32
    assert matcher.mask().shape == (1539,)
    tokens = allowed(matcher)
    assert len(tokens) > 40_000
    assert all(map(byte_level.token_bytes, tokens))
    assert byte_level.special_ids.isdisjoint(tokens)


def test_whitespace_in_json_is_bounded(fits):
    grammar = from_json_schema({"type": "object"}, "schema")
    value = {"a": [1, {"b": None}]}
    for options in ({}, {"indent": 4}, {"separators": (",", ":")}):
        assert fits(grammar, json.dumps(value, **options))
    for text in ("{\n\n}", "{  }", "{\n" + " " * 25 + "}", "{} ", "[]"):
        assert not fits(grammar, text)


def test_every_end_token_is_allowed_just_when_the_grammar_may_end(compiler, byte_level):
    matcher = compiler.matcher(from_regex("a{1,2}", "regex"))
    a = byte_level.token_id("a")
    assert allowed(matcher) == [a, byte_level.token_id("aa")]
    matcher.advance([a])
    assert allowed(matcher) == [0, 2, a]
    matcher.advance([0, 2])  # ignore_eos
    assert allowed(matcher) == [0, 2]


def test_a_dead_end_fails_that_matcher_alone(compiler, byte_level):
    grammar = from_regex("ab", "regex")
    broken, other = compiler.matcher(grammar), compiler.matcher(grammar)
    broken.advance(byte_level.encode("x"))
    with pytest.raises(GrammarError, match="cannot go on"):
        broken.mask()
    other.advance(byte_level.encode("ab"))
    assert allowed(other) == [0, 2]


def test_a_finished_grammar_without_end_tokens_is_a_dead_end(sentencepiece):
    compiler = Compiler(sentencepiece, sentencepiece.size, frozenset())
    matcher = compiler.matcher(from_regex("a", "regex"))
    matcher.advance([sentencepiece.token_id("a")])
    with pytest.raises(GrammarError, match="none of the model's tokens"):
        matcher.mask()


@pytest.mark.parametrize(
    ("build", "source", "good", "bad"),
    [
        (from_regex, r"\d+/\d", "12/3", "١/٢"),
        (from_regex, "^(yes|no)\n$", "no\n", "no"),
        (from_regex, "x*", "", "y"),
        (from_regex, r"[\w.]+\s[^\d]", "a.b c", "a.b 1"),
        (from_ebnf, NESTED, "[1,[22,[]]]", "[1,[2]"),
        (from_ebnf, 'root ::= "(" root ")" | ""', "(())", "(()"),
        (from_ebnf, 'root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        (from_ebnf, '\ufeffroot ::= "a" # root\r\n\r\n  | start\r\nstart ::= "#."', "#.", "#x"),
        (from_ebnf, r'root ::= "\u00e9\x41\[\"" [\u0041-\u0043\-\]/]+', 'éA["B-]/', 'éA["D'),
        (from_ebnf, "root ::= .{2}", "a\n", "a"),
        (from_ebnf, 'start: "a" N\nN: /[0-9]+/', "a12", "a"),
        (from_ebnf, '%llguidance {}\nstart: "a" <|im_start|> // note', "a<|im_start|>", "a"),
    ],
)
def test_a_grammar_fits_its_language(compiler, fits, build, source, good, bad):
    grammar = build(source, "field")
    compiler.validate(grammar, "field")
    assert fits(grammar, good)
    assert not fits(grammar, bad)


@pytest.mark.parametrize("trigger", ["<fn=", "<|im_start|>"])
def test_a_structural_tag_constrains_only_its_structures(compiler, byte_level, fits, trigger):
    structures = [
        {"begin": f"{trigger}{kind}>", "schema": {"type": kind}, "end": "</fn>"}
        for kind in ("array", "object")
    ]
    grammar = from_structural_tag({"structures": structures, "triggers": [trigger]}, byte_level, "")
    compiler.validate(grammar, "tag")
    assert fits(grammar, "")
    assert fits(grammar, f"So: {trigger}array>[1]</fn>{trigger}object>{{}}</fn> done")
    assert not fits(grammar, f"So: {trigger}array>{{}}</fn>")
    assert not fits(grammar, f"{trigger}other>")


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


UNENFORCEABLE = {
    "uniqueItems": True,
    "not": {"type": "string"},
    "contains": {"const": 1},
    "if": {"type": "string"},
    "propertyNames": {"maxLength": 1, "pattern": "a"},
    "dependentRequired": {"a": ["b"]},
    "dependencies": {"a": ["b"]},
    "unevaluatedProperties": False,
    "oneOf": [{"type": "integer"}, {"minimum": 1}],
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_keyword_is_refused_if_it_cannot_be_enforced(compiler, keyword):
    schema = {"items": {keyword: UNENFORCEABLE[keyword]}, "x-guidance": {"lenient": True}}
    with pytest.raises(BadRequest, match=f"schema: .*{keyword}"):
        compiler.validate(from_json_schema(schema, "schema"), "schema")


@pytest.mark.parametrize(
    ("build", "source", "message"),
    [
        (from_json_schema, "{", "not valid JSON"),
        (from_json_schema, "[" * 5000, "not valid JSON"),
        (from_json_schema, "[]", "must be a JSON object"),
        (from_json_schema, '{"const": "\\ud800"}', "surrogate"),
        (from_json_schema, {"type": "text"}, "text"),
        (from_json_schema, {"$ref": "#"}, "no text fits"),
        (from_json_schema, {"$ref": "#/missing"}, "missing"),
        (from_json_schema, {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        (from_json_schema, {"const": "a" * 300_000}, "the limit is 262,144"),
        (from_json_schema, chain(6000), "too complex"),
        (from_regex, "(a", "unclosed group"),
        (from_regex, "a(?=b)", "look-around"),
        (from_regex, "a?" * 30_000, "too complex"),
        (from_regex, "a" * 70_000, "the limit is 65,536"),
        (from_ebnf, 'a ::= "a"', "needs a `root"),
        (from_ebnf, "root ::= nowhere", "nowhere"),
        (from_ebnf, 'root ::= "a', "not a valid GBNF"),
        (from_ebnf, "root ::= " + "(" * 5000, "not a valid GBNF"),
        (from_ebnf, 'root ::= "a"\n' * 1025, "1,025 rules"),
        (from_ebnf, "start: <|unknown|>", "unknown"),
    ],
    ids=lambda value: f"{getattr(value, '__name__', value)!s:.24}",
)
def test_a_bad_grammar_is_refused_with_its_field_and_cause(compiler, build, source, message):
    with pytest.raises(BadRequest, match=f"^field: .*{message}"):
        compiler.validate(build(source, "field"), "field")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"format": {}}, "needs .structures"),
        ({"structures": [1], "triggers": []}, "structure 0 needs"),
        ({"structures": [{"begin": "a", "schema": {}, "end": ""}], "triggers": [""]}, "no trigger"),
    ],
)
def test_a_bad_structural_tag_is_refused(byte_level, spec, message):
    with pytest.raises(BadRequest, match=message):
        from_structural_tag(spec, byte_level, "structural_tag")
