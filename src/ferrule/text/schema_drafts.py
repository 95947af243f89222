"""Reads schemas of older drafts, and of OpenAPI, as JSON Schema 2020-12."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.text.schema import COMBINATORS, Schema, resolve

_HOLD_SCHEMAS = (
    *COMBINATORS,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "not"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "if", "then", "else"),
)
_NAME_SCHEMAS = (
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependencies"),
)
# Keywords that a rewrite may rename or remove, which would break a pointer through them.
_UNSTABLE = {*_HOLD_SCHEMAS, "dependentSchemas", "dependencies"} - {"allOf", "anyOf"}


def upgraded(schema: Mapping[str, Any]) -> Schema:
    """A copy that means the same in draft 2020-12. What is invalid in it stays so."""
    root: Schema = json.loads(json.dumps(schema))
    _move_targets(root)
    for node in subschemas(root):
        _upgrade(node)
    return root


def problem_in(schema: Schema) -> str | None:
    """What makes it invalid in draft 2020-12, if anything does."""
    from jsonschema import Draft202012Validator

    error = next(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema), None)
    if not error:
        return None
    return f"not a valid JSON Schema at {error.json_path:.80}: {error.message:.200}."


def subschemas(root: Schema) -> Iterator[Schema]:
    """Each object that serves as a schema, once. The caller may change it before it is entered."""
    waiting: list[Any] = [root]
    seen: dict[int, Schema] = {}  # It holds them, so that no id is used twice.
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        waiting.append(resolve(node.get("$ref"), root))
        for key, value in node.items():
            if key in _NAME_SCHEMAS and isinstance(value, dict):
                waiting += value.values()
            elif key in _HOLD_SCHEMAS:
                waiting += value if isinstance(value, list) else [value]


def _move_targets(root: Schema) -> None:
    """Moves into "$defs" what a pointer such as zod's "#/properties/pair/items/0" names."""
    moved: dict[int, tuple[str, Schema]] = {}
    definitions = root.get("$defs", {})
    if not isinstance(definitions, dict):
        return
    for node in list(subschemas(root)):
        target = resolve(node.get("$ref"), root)
        if isinstance(target, dict) and not _UNSTABLE.isdisjoint(node["$ref"].split("/")):
            name = f"moved-{len(moved)}"
            while name in definitions:
                name += f"-{len(moved)}"
            node["$ref"] = "#/$defs/" + moved.setdefault(id(target), (name, target))[0]
    for name, target in moved.values():
        root.setdefault("$defs", {})[name] = dict(target)
        target.clear()
        target["$ref"] = f"#/$defs/{name}"


def _upgrade(node: Schema) -> None:
    if isinstance(node.get("$schema"), str):
        del node["$schema"]
    for key in ("id", "$id"):
        if isinstance(name := node.get(key), str) and name.startswith("#"):
            del node[key]
            if name[1:2].isalpha():
                node["$anchor"] = name[1:]
    if isinstance(node.get("items"), list):
        if prefix := node.pop("items"):
            node["prefixItems"] = prefix
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    node.pop("additionalItems", None)
    for bound, key in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(key), bool) and node.pop(key) and bound in node:
            node[key] = node.pop(bound)
    # Draft 3 has these two.
    if node.get("type") == "any":
        del node["type"]
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        listed = set(map(str, required))
        for name, value in properties.items():
            if isinstance(value, dict) and value.get("required") is True and name not in listed:
                node.setdefault("required", []).append(name)
