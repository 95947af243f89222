"""Schemas as pydantic, zod and older drafts write them, for an answer and for a forced call."""

import enum
import json
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from ferrule.utils.errors import BadRequest
from tests.support.chats import chat_call, chat_parser
from tests.support.grammars import Compiler, accepts

QUESTION = [{"role": "user", "content": "Hi"}]
NUMBER, TEXT = {"type": "number"}, {"type": "string"}


@pytest.fixture(scope="module")
def compiler(sentencepiece):
    return Compiler(sentencepiece, sentencepiece.size, frozenset({2}))


@pytest.fixture(scope="module")
def grammar_of(sentencepiece):
    parser = chat_parser(sentencepiece, "chatml")
    return lambda **body: chat_call(parser, messages=QUESTION, **body).seq_inputs[0].request.grammar


@pytest.fixture(params=["answer", "call"])
def admitted(request, compiler, grammar_of):
    def admitted(schema, values, strict=False):
        """Those of the values that the model could write under the key "v"."""
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        whole = {"type": "object", "properties": {"v": schema}, **definitions}
        if request.param == "answer":
            named = {"schema": whole, "strict": strict}
            grammar = grammar_of(response_format={"type": "json_schema", "json_schema": named})
            frame = '{"v": %s}'
        else:
            tool = {"function": {"name": "f", "parameters": whole, "strict": strict}}
            grammar = grammar_of(tools=[tool], tool_choice="required")
            frame = '<tool_call>{"name": "f", "arguments": {"v": %s}}</tool_call>'
        if not values:
            compiler.validate(grammar, "schema")
        return [v for v in values if accepts(compiler, grammar, spelled(frame % json.dumps(v)))]

    return admitted


def spelled(text):
    return [3 + byte for byte in text.encode()]  # the tokens <0x00> to <0xFF>


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def brief(value):
    return f"{value!s:.40}"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": [NUMBER]}, [[1, "a"]], [["a"]]),
        ({"items": [NUMBER], "additionalItems": TEXT}, [[1, "a"]], [[1, 2]]),
        ({"items": [NUMBER, {"$ref": "#/properties/v/items/0"}]}, [[1, 2]], [[1, "a"]]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"type": "integer", "maximum": 1, "exclusiveMaximum": False}, [1], [2]),
        ({"properties": {"a": {"type": "any", "required": True}}}, [{"a": []}], [{}]),
        ({"$id": "#/properties/v", "$schema": "urn:own", **TEXT}, ["a"], [1]),
        ({"type": "string", "format": "binary", "maxLength": 2}, ["ab"], ["abc"]),
        ({"propertyNames": {"maxLength": 3}}, [{"abc": 1, "d": 2}], [{"abcd": 1}]),
        (
            {"propertyNames": {"pattern": "^x"}, "properties": {"a": {}, "x": NUMBER}},
            [{"x": 1, "xy": "a"}],
            [{"a": 1}, {"x": "a"}, {"y": 1}],
        ),
        ({"propertyNames": TEXT, "additionalProperties": NUMBER}, [{"a": 1}], [{"a": "b"}]),
        (of(dict[Side, int]), [{"left": 1}, {}], [{"up": 1}, {"left": "a"}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1, None]),
        ({"properties": {"a": {"not": {}}}}, [{"b": 1}], [{"a": 1}]),
        ({"items": NUMBER, "uniqueItems": False}, [[1, 1]], [["a"]]),
        (
            of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
            [{"kind": "dog"}],
            [{"kind": "cow"}],
        ),
    ],
    ids=brief,
)
@pytest.mark.parametrize("strict", [False, True])
def test_what_can_be_enforced_is(admitted, schema, good, bad, strict):
    assert admitted(schema, good + bad, strict) == good


IN_PART = [
    ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, [1, 5.5], [1.5]),
    (of(set[int]), [[1, 2]], [["a"]]),
    ({"type": "string", "pattern": "^(?=a).+$"}, ["a"], ["", 1]),
    ({"pattern": r"^(?!\.)(?!.*(\.\.))[a-z.(]+\b$"}, ["a.(b"], ["A"]),
    ({"pattern": r"^(.)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
    ({"not": {"type": "null"}, "maximum": 1}, [1, "a"], [2]),
    ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 2}}, [6], ["a"]),
    ({"properties": {"if": NUMBER}, "dependencies": {"if": ["b"]}}, [{}], [{"if": "a"}]),
    ({"additionalProperties": NUMBER, "minProperties": 2}, [{"a": 1, "b": 2}], [{"a": "b"}]),
    ({"properties": {"a": NUMBER, "b": {}}, "maxProperties": 1}, [{"a": 1}], [{"a": "b"}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), IN_PART, ids=brief)
def test_without_strict_the_rest_is_enforced(admitted, schema, good, bad):
    assert admitted(schema, good + bad) == good


def test_pydantics_decimal_is_served(admitted):
    assert admitted(of(Decimal), [1.5, "1.5", []]) == [1.5, "1.5"]


@pytest.mark.parametrize("schema", [schema for schema, _, _ in IN_PART], ids=brief)
def test_with_strict_it_is_all_or_nothing(admitted, schema):
    with pytest.raises(BadRequest, match="cannot be enforced"):
        admitted(schema, [], strict=True)


@pytest.mark.parametrize(
    "schema",
    [{"uniqueItems": "yes"}, {"if": {"type": "strng"}}, {"propertyNames": {"maxLength": "a"}}],
    ids=brief,
)
def test_an_invalid_schema_is_refused_without_strict_too(admitted, schema):
    with pytest.raises(BadRequest, match="not a valid JSON Schema"):
        admitted(schema, [])


def test_a_malformed_pattern_is_refused_without_strict_too(admitted):
    with pytest.raises(BadRequest, match="regex"):
        admitted({"pattern": "(?=a"}, [])


def test_json_mode_enforces_a_schema_beside_it(compiler, grammar_of):
    grammar = grammar_of(response_format={"type": "json_object", "schema": {"required": ["n"]}})
    assert [accepts(compiler, grammar, spelled(text)) for text in ("{}", '{"n":1}')] == [0, 1]


def test_keys_come_in_the_order_of_properties(admitted):
    schema = {"properties": {"z": {}, "a": {}}, "required": ["m", "a"]}
    values = [dict.fromkeys(keys, 1) for keys in ("zamx", "am", "azm", "zma", "xam")]
    assert list(map("".join, admitted(schema, values))) == ["zamx", "am"]
