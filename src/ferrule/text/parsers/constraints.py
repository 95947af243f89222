"""Grammars that force tool calls, and that let a model reason before a constrained answer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ferrule.protocol.request import Grammar
from ferrule.text.grammar import from_lark, json_rule, literal, text_until, with_preamble
from ferrule.text.parsers.formats import END_THINK, THINK, Slot, ToolFormat
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest

Tools = Mapping[str, Mapping[str, Any] | None]
"""Each tool's name, and the schema of its parameters if it has any."""

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")


def forced_calls(form: ToolFormat, tools: Tools, parallel: bool, tokenizer: Tokenizer) -> Grammar:
    """One call of one of the tools or, if `parallel`, one or more."""

    def markup(text: str) -> str:
        pieces = re.split(r"(\s+)", text)
        return " ".join(literal(piece, tokenizer) + "?" * piece.isspace() for piece in pieces)

    def spell(piece: str | Slot, name: str, arguments: str) -> str:
        if piece is Slot.OBJECT:
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}": '
            return f'{literal(head, tokenizer)} {arguments} "}}"'
        if piece is Slot.NAME:
            return literal(name, tokenizer)
        return arguments if piece is Slot.ARGUMENTS else markup(piece)

    # Each schema stays a document of its own, so that its "$ref"s still point into it.
    rules = [
        f"arguments_{index}: {json_rule(_arguments_schema(name, schema), 'tools')}"
        for index, (name, schema) in enumerate(tools.items())
    ]
    groups = []
    for number, layout in enumerate(form.layouts):
        calls = (
            " ".join(spell(piece, name, f"arguments_{index}") for piece in layout.call)
            for index, name in enumerate(tools)
        )
        rules.append(f"call_{number}: {' | '.join(calls)}")
        more = f"({markup(layout.separator)} call_{number})*" if parallel else ""
        groups.append(f"{markup(layout.lead)} call_{number} {more} {markup(layout.close)}")
    start = f"start: ({markup(form.trigger)}){'?' * form.bare} ({' | '.join(groups)})"
    return from_lark("\n".join([start, *rules]), "tools")


def _arguments_schema(name: str, schema: Mapping[str, Any] | None) -> dict[str, Any]:
    whole = {"type": "object", **(schema or {"properties": {}})}
    if whole["type"] != "object":
        raise BadRequest(f'the parameters of {name!r:.80} must have the type "object".', "tools")
    listed, required = whole.get("properties"), whole.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list)
    if complete and all(str(key) in whole["properties"] for key in required):
        # A function takes the arguments that it lists; left free, small models invent more.
        return whole if whole.keys() & _COMBINATORS else {"additionalProperties": False, **whole}
    return whole


def after_reasoning(grammar: Grammar, opened: bool, tokenizer: Tokenizer) -> Grammar:
    """Free reasoning, then the grammar. Unless already `opened`, the model may skip reasoning."""
    think = literal(THINK, tokenizer)
    rest = "thought /\\n{1,2}/?"
    if not opened:
        start = f"({think} {rest})?"
    else:  # As plain text, an opening tag is a part of the thought.
        start = rest if think.startswith('"') else f"{think}? {rest}"
    lark = f"start: {start} @body\n{text_until('thought', END_THINK, tokenizer)}"
    return with_preamble(grammar, lark)
