import datetime as dt
import ipaddress
import json
import random
import re
import uuid
from decimal import Decimal, localcontext

import jsonschema
import pytest

from ferrule.text.grammar import from_json_schema
from ferrule.text.parsers import ModelFormats
from ferrule.utils.errors import BadRequest, GrammarError
from tests.support.grammars import Compiler, accepts, allowed

BIG = 1234567890123456789
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.fixture(scope="module")
def compiler(sentencepiece):
    return Compiler(sentencepiece, sentencepiece.size, frozenset({2}))


def spelled(text):
    return [3 + byte for byte in text.encode()]  # the tokens <0x00> to <0xFF>


@pytest.fixture(scope="module")
def fits(compiler):
    return lambda schema, text: accepts(compiler, from_json_schema(schema, "s"), spelled(text))


def write(compiler, grammar, seed):
    """A random answer, a byte at a time, that leans to the lowest and the highest digit."""
    rng, matcher, text = random.Random(seed), compiler.matcher(grammar), bytearray()
    lean, haste = rng.choice([min, max, rng.choice]), rng.choice([0.02, 0.3])
    while True:
        tokens = allowed(matcher)
        choices = [token - 3 for token in tokens if 3 <= token < 259]
        if 2 in tokens and (not choices or rng.random() < haste + len(text) / 1000):
            return text.decode()
        assert len(text) < 5000, f"seed {seed} does not end"
        ends = [byte for byte in choices if byte in b'"]},']
        digits = [byte for byte in choices if byte in b"0123456789"]
        if ends and rng.random() < haste + len(text) / 1000:
            text.append(rng.choice(ends))
        else:
            text.append(lean(digits) if digits and rng.random() < 0.6 else rng.choice(choices))
        matcher.advance([3 + text[-1]])


def answers(compiler, schema, count=12):
    grammar = from_json_schema(schema, "s")
    return [json.loads(write(compiler, grammar, seed)) for seed in range(count)]


@pytest.mark.parametrize(
    "value",
    [BIG, -BIG, 2**63 - 1, 2**64 - 1, 10**30 + 1, 1e23, 123456789.12345679, 1.5e-300, [{"a": BIG}]],
    ids=str,
)
def test_a_constant_comes_out_exactly(compiler, value):
    assert answers(compiler, {"const": value}, 2) == [value] * 2


def test_neighbouring_constants_stay_apart(compiler):
    schema = {"type": "integer", "enum": [BIG, BIG + 1, BIG + 2, 7, "a"], "maximum": BIG + 1}
    compiler.validate(from_json_schema(schema, "s"), "s")
    assert set(answers(compiler, schema, 24)) == {BIG, BIG + 1, 7}


ORDER = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 3},
        "id": {"$ref": "#/$defs/id"},
        "count": {"$ref": "#/$defs/count"},
        "parent": {"anyOf": [{"$ref": "#"}, {"type": "null"}, {"type": "integer"}]},
        "ids": {"type": "array", "items": {"$ref": "#/$defs/id"}, "minItems": 2, "maxItems": 3},
        "pair": {
            "type": "array",
            "prefixItems": [{"const": BIG}, {"type": "number"}],
            "items": False,
        },
        "by_name": {"type": ["object", "null"], "additionalProperties": {"const": -BIG}},
        "kind": {"oneOf": [{"const": BIG, "title": "a"}, {"const": 12, "title": "b"}]},
    },
    "required": ["id"],
    "$defs": {"id": {"format": "int64", "enum": [BIG, BIG + 1]}, "count": INT64},
}


def test_long_constants_are_exact_anywhere_in_a_schema(compiler, fits):
    compiler.validate(from_json_schema(ORDER, "s"), "s")
    values = answers(compiler, ORDER, 40)
    for value in values:
        jsonschema.validate(value, ORDER)
    assert {key for value in values for key in value} == set(ORDER["properties"])
    for parent in (None, 12, {"id": BIG + 1}):
        value = {"note": "é", "id": BIG, "count": 5, "parent": parent, "ids": [BIG] * 3}
        value |= {"pair": [BIG, 1.5], "by_name": {"a": -BIG, "b": -BIG}, "kind": 12}
        for layout in ({}, {"indent": 2}, {"separators": (",", ":")}):
            assert fits(ORDER, json.dumps(value, ensure_ascii=False, **layout))


def test_a_forced_call_has_exact_constants_and_real_dates(compiler, sentencepiece):
    schema = {"properties": {"id": {"enum": [BIG]}, "on": {"format": "date"}, "n": INT64}}
    formats = ModelFormats(sentencepiece, "", "qwen")
    grammar = formats.reply_format("", tools={"f": schema}, forced=True).grammar
    call = '<tool_call>{"name": "f", "arguments": {"id": %d, "on": "%d-02-29", "n": 1}}</tool_call>'
    assert accepts(compiler, grammar, spelled(call % (BIG, 2024)))
    assert not accepts(compiler, grammar, spelled(call % (BIG, 2023)))
    assert not accepts(compiler, grammar, spelled(call % (float(BIG), 2024)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INT64, [0, -1, BIG, -BIG], [2**63, -(2**63) - 1]),
        ({"type": "integer", "exclusiveMinimum": -(2**63) - 1}, [-BIG, 2**70], [-(2**63) - 1]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [BIG], [2**64, -1]),
        ({"type": "integer", "minimum": BIG}, [BIG + 1000], [BIG - 1]),
        ({"type": "integer", "exclusiveMaximum": 2**53 + 4}, [2**53], [2**53 + 4]),
        ({"type": "integer", "minimum": BIG, "maximum": BIG + 1}, [BIG, BIG + 1], [BIG - 1]),
        (
            {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38},
            [1.5],
            [10**39],
        ),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, 0.0]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, [0.1], [0]),
        ({"type": "integer", "exclusiveMinimum": 0, "multipleOf": 5}, [5], [0, 1]),
        ({"type": "string", "maxLength": 2**63 - 1}, ["abc"], [1]),
        (
            {"properties": {"minimum": {"const": {"maximum": 1e3}}}},
            [{"minimum": {"maximum": 1000}}],
            [],
        ),
    ],
)
def test_bounds_are_clamped_inwards(fits, schema, good, bad):
    assert [value for value in good + bad if fits(schema, json.dumps(value))] == good


def test_any_number_between_random_bounds_is_valid(compiler):
    rng, tried = random.Random(0), 0
    points = [0, 1, 2, 0.5, 1.5, 0.05, 0.1 + 0.2, 1e-9, 99.99, 2**53, 2**53 + 3, BIG, 2**63, 1e30]
    points = sorted({sign * point for point in points for sign in (1, -1)})
    for _ in range(150):
        start = rng.randrange(len(points) - 1)
        low, high = points[start], rng.choice(points[start + 1 : start + 4])
        schema = {"type": rng.choice(["number", "integer"])}
        bounds = [
            {rng.choice(["minimum", "exclusiveMinimum"]): low},
            {rng.choice(["maximum", "exclusiveMaximum"]): high},
        ]
        for bound in rng.sample(bounds, rng.choice([1, 2, 2])):
            schema |= bound
        if rng.random() < 0.2:
            schema["multipleOf"] = rng.choice([3, 7, 10])
        try:
            grammar = from_json_schema(schema, "s")
            compiler.matcher(grammar)
        except (BadRequest, GrammarError):  # an empty range, or one past 64 bits
            continue
        tried += 1
        # As decimals, since reading 1.99999999999999999 as a double is the reader's error.
        validator = jsonschema.Draft202012Validator(
            json.loads(json.dumps(schema), parse_float=Decimal)
        )
        for seed in range(6):
            text = write(compiler, grammar, seed)
            with localcontext(prec=5000):
                assert validator.is_valid(json.loads(text, parse_float=Decimal)), (schema, text)
    assert tried > 100


def check_host(text):
    assert len(text) <= 253
    for label in text.split("."):
        assert re.fullmatch("(?!-|..--)[a-zA-Z0-9-]{1,63}(?<!-)", label)


def check_email(text):
    local, host = text.split("@")
    assert len(local) <= 64
    assert all(local.split("."))
    check_host(host)


CHECKS = {
    "date": dt.date.fromisoformat,
    "time": lambda text: dt.time.fromisoformat(text.upper()),
    "date-time": lambda text: dt.datetime.fromisoformat(text.upper()),
    "hostname": check_host,
    "email": check_email,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}


@pytest.mark.parametrize("name", CHECKS)
def test_any_string_of_a_format_is_valid(compiler, name):
    for text in answers(compiler, {"type": "string", "format": name}, 30):
        CHECKS[name](text)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29 2000-02-29 2023-12-31", "2023-02-29 1900-02-29 0000-01-01 2023-04-31"),
        ("date-time", "2024-02-29T23:59:59.5+01:00", "2023-02-29T00:00:00Z 2024-01-01T10:00:60Z"),
        ("time", "00:00:00Z", "10:00:60Z"),
        ("hostname", "a a-b.example.com abc--d", f"xn--a.com {'a.' * 127}a"),
        ("email", "a.b+c@example.com", f"{'a' * 65}@example.com a@{'b' * 64}.com"),
    ],
)
def test_a_format_admits_only_what_validates(fits, name, good, bad):
    schema = {"$ref": "#/components/format", "components": {"format": {"format": name}}}
    assert [text for text in f"{good} {bad}".split() if fits(schema, f'"{text}"')] == good.split()


@pytest.mark.parametrize("more", [{}, {"minLength": 5}])
def test_a_format_goes_with_the_schemas_own_pattern(byte_level, more):
    compiler = Compiler(byte_level, byte_level.size, frozenset({2}))
    grammar = from_json_schema({"format": "email", "pattern": r"@x\.com$", **more}, "s")
    texts = ['"ab@x.com"', '"ab@y.com"', '"a..b@x.com"']
    assert [t for t in texts if accepts(compiler, grammar, byte_level.encode(t))] == texts[:1]


def optional_keys(count, **more):
    keys = {f"key{index}": {"type": "string"} for index in range(count)}
    return {"type": "object", "properties": keys, **more}


@pytest.mark.parametrize(
    "schema",
    [
        optional_keys(499),
        optional_keys(2040, additionalProperties=False),
        optional_keys(60, additionalProperties=False, minProperties=1),
    ],
    ids=["499", "2040", "at least one"],
)
def test_a_wide_object_is_written_to_its_end(byte_level, schema):
    compiler = Compiler(byte_level, byte_level.size, frozenset({2}))
    text = json.dumps({"key0": "a b", "key1": "", "key59": "c"}, indent=1)
    assert accepts(compiler, from_json_schema(schema, "s"), byte_level.encode(text))


def test_a_wide_object_of_long_constants_is_written_to_its_end(fits):
    schema = {"type": "object", "properties": {f"k{n}": {"const": BIG} for n in range(1200)}}
    assert fits(schema, json.dumps({"k0": BIG, "k1199": BIG}))


def test_an_escaped_key_cannot_replace_a_listed_one(fits):
    schema = {"properties": {"a": {"type": "integer"}}}
    assert fits(schema, r'{"a":1,"b":"x\n"}')
    assert not fits(schema, r'{"a":1,"\u0061":"x"}')
    assert fits({"properties": {"a": {"const": "\x01"}}}, r'{"a":"\u0001"}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (optional_keys(3000), "3,000 optional keys"),
        ({"items": {"anyOf": [optional_keys(900)] * 3}}, "2,700 optional keys"),
        ({"type": "object", "minProperties": 2}, "repeating one key"),
        ({"multipleOf": 4000000007}, "too many digits"),
        ({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "Write them as one"),
        ({"minimum": 1e30}, "fits 64 bits"),
        ({"allOf": [{"const": BIG}, {"minimum": 0}]}, "over 15 digits.*allOf"),
        ({"items": {"const": BIG}, "uniqueItems": True}, "uniqueItems"),
        ({"items": {"const": BIG}, "minItems": "a"}, "minItems"),
        ({"type": "string", "const": BIG}, "does not fit"),
        ({"const": float("inf")}, "no number inf"),
        ({"prefixItems": [{"minimum": BIG, "maximum": BIG + 4000}] * 3000}, "narrow ranges"),
        (
            {
                "prefixItems": [{"const": BIG}, *[{"$ref": "#/$defs/long"}] * 99],
                "$defs": {"long": {"const": "a" * 100000}},
            },
            "over 15 digits.*so large",
        ),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_what_could_go_wrong_in_mid_answer_is_refused_first(compiler, schema, message):
    with pytest.raises(BadRequest, match=f"^field: .*{message}"):
        compiler.validate(from_json_schema(schema, "field"), "field")
