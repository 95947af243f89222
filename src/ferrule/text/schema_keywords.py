"""Deals with the keywords of a schema that llguidance lacks.

Some can be said in keywords that it has. The others are left for it to refuse if the client asked
for `strict`, and are otherwise removed, so that the rest of the schema is enforced.
"""

import re
from typing import Any

from ferrule.text.schema import ASSERTIONS, Schema, SchemaError, check_divisors, is_number, resolve
from ferrule.text.schema_drafts import problem_in, subschemas

_KNOWN_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_ASK_NOTHING = {
    "uniqueItems": False,
    "not": False,
    "unevaluatedProperties": True,
    "unevaluatedItems": True,
    "propertyNames": True,
}
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("unevaluatedProperties", "unevaluatedItems"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_REGEX_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def fit_keywords(root: Schema, strict: bool) -> Schema:
    """Rewrites a schema of draft 2020-12 in place, and returns it."""
    for node in subschemas(root):
        for key, value in _ASK_NOTHING.items():
            if node.get(key) is value:
                del node[key]
        if isinstance(node.get("format"), str) and node["format"] not in _KNOWN_FORMATS:
            del node["format"]
        if _admits_all(node.get("not")):
            _remove(node, "not")
            _also(node, False)
        if "propertyNames" in node:
            _fit_property_names(node, root, strict)
        if not strict:
            _relax(node)
    return root


def _admits_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and ASSERTIONS.isdisjoint(schema))


def _remove(node: Schema, key: str) -> None:
    """llguidance will not see the keyword, so it cannot say if that is malformed."""
    if problem := problem_in({key: node.pop(key)}):
        raise SchemaError(f"it is {problem}")


def _also(node: Schema, schema: Schema | bool) -> None:
    if not isinstance(others := node.setdefault("allOf", []), list):
        raise SchemaError("allOf must be a list.")
    others.append(schema)


def _fit_property_names(node: Schema, root: Schema, strict: bool) -> None:
    """As a closed object with those keys. llguidance cannot intersect two patterns for keys."""
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() & ASSERTIONS == {"$ref"}:
        names = resolve(names["$ref"], root)
    if names is False:
        names = {"enum": []}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    asked = (names.keys() & ASSERTIONS) - {"type"}
    if problem := problem_in({key: names[key] for key in asked - {"not", "if"}}):
        raise SchemaError(f"its propertyNames is {problem}")
    closed: Schema = {}
    if key := next((key for key in ("const", "enum") if key in asked), None):
        listed = [names[key]] if key == "const" else names[key]
        closed["properties"] = {name: {} for name in listed if isinstance(name, str)}
        asked -= {key}
    elif "patternProperties" in node:
        pass
    elif "pattern" in asked:
        pattern = names["pattern"] if strict else _without_lookarounds(names["pattern"])
        closed["patternProperties"] = {pattern: {}}
        asked -= {"pattern"}
    elif asked & {"minLength", "maxLength"}:
        most = int(names["maxLength"]) if names.get("maxLength", 2**31) < 2**31 else ""
        closed["patternProperties"] = {f"^(?s:.{{{int(names.get('minLength', 0))},{most}}})$": {}}
        asked -= {"minLength", "maxLength"}
    if not (asked and strict):
        _remove(node, "propertyNames")
        if closed:
            _also(node, closed | {"additionalProperties": False})


def _relax(node: Schema) -> None:
    """Each change here only widens the schema."""
    for key in (*_UNENFORCEABLE, *_unenforceable_counts(node)):
        if key in node:
            _remove(node, key)
    if "oneOf" in node and "anyOf" in node:
        _also(node, {"anyOf": node.pop("oneOf")})
    elif "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _without_lookarounds(node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {_without_lookarounds(k): v for k, v in patterns.items()}
    try:
        check_divisors([node])
    except SchemaError:
        _remove(node, "multipleOf")


def _unenforceable_counts(node: Schema) -> list[str]:
    """Beside optional keys, llguidance counts only to one of them, and only in a closed object."""
    properties, required = node.get("properties", {}), node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return []
    counts = {key: node[key] for key in ("minProperties", "maxProperties") if key in node}
    if not (counts and properties.keys() - map(str, required)):
        least = counts.get("minProperties")
        return ["minProperties"] if is_number(least) and least > len(required) + 1 else []
    is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
    return [key for key in counts if not (is_closed and counts[key] == len(required) + 1)]


def _without_lookarounds(pattern: str) -> str:
    """A pattern for at least the same strings, with no lookaround, boundary or backreference."""
    kept: list[str] = []
    hidden: list[bool] = []  # for each open group: whether it is in a lookaround
    has_backreference = False
    for piece in _REGEX_PIECE.findall(pattern):
        is_hidden = piece in _LOOKAROUNDS or bool(hidden and hidden[-1])
        if piece.startswith("("):
            hidden.append(is_hidden)
        elif piece == ")":
            if not hidden:
                return pattern  # It is malformed, and llguidance will say how.
            hidden.pop()
        if not is_hidden and piece not in (r"\b", r"\B"):
            has_backreference |= piece[0] == "\\" and piece[-1] in "123456789k"
            kept.append(piece)
    if hidden:
        return pattern
    return "" if has_backreference else "".join(kept)
