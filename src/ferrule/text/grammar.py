"""Writes a request's constraint as an llguidance grammar. `matcher.py` checks and runs it.

A grammar's source is a JSON list of named parts. The first is the whole; it calls the others.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.protocol.request import Grammar
from ferrule.text.schema import MAX_GRAMMAR_CHARS, SchemaError, tighten
from ferrule.text.schema_drafts import upgraded
from ferrule.text.schema_keywords import fit_keywords
from ferrule.text.schema_rules import schema_expression
from ferrule.text.tokenizer import Tokenizer, check_unicode
from ferrule.utils.errors import BadRequest

MAX_PATTERN_CHARS = 64 * 1024
"""The longest regex or EBNF grammar."""
MAX_RULES = 1024
"""The most GBNF rules, or structures of a structural tag."""

ANY_TEXT = "/(?s:.*)/"

# The model picks how to spell forced text. Otherwise each mask would tokenize all that is forced.
_LARK_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_GBNF_PIECE = re.compile(
    r"""(?P<quoted>"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?)|(?P<name>[\w-]+)"""
    r"|(?P<gap>(?:\s|\#.*)++)(?P<bar>\|)?|(?P<dot>\.)"
)
_GBNF_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


def from_json_schema(
    schema: str | Mapping[str, Any] | bool, field: str, strict: bool = True
) -> Grammar:
    """JSON that fits a schema, given parsed or as text. JSON mode is {"type": "object"}."""
    parsed = _parse_json(schema, field)
    return from_lark(f"start: {json_rule(parsed, field, strict)}", field)


def from_regex(pattern: str, field: str) -> Grammar:
    r"""Text that the pattern matches in full. \d, \w and \s are ASCII only."""
    from llguidance import regex_to_lark

    _check_text(pattern, MAX_PATTERN_CHARS, field)
    return from_lark(f"start: /{regex_to_lark(pattern or '(?:)', 'dws')}/", field)


def from_ebnf(text: str, field: str) -> Grammar:
    """A grammar in GBNF, which starts at `root ::=`, or in Lark, which starts at `start:`."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    _check_text(text, MAX_PATTERN_CHARS, field)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if re.search(r"(?m)^[ \t]*+(%llguidance\b|\??start[ \t]*+:(?!:=))", text):
        return from_lark(text, field)
    if not re.search(r"(?m)^[ \t]*+root[ \t]*+::=", text):
        raise BadRequest("the grammar needs a `root ::=` rule (GBNF) or `start:` (Lark).", field)
    _check_count(text.count("::="), "rules", field)  # converting is quadratic in them
    try:
        # The extra rule lets a grammar without recursion become one regex. That is faster, and
        # exact: a lexer that is greedy between rules could never finish `word "s"`.
        lark = gbnf_to_lark(f"{_GBNF_PIECE.sub(_respell_gbnf, text)}\nroot ::= root-")
    except Exception as error:  # the converter has no narrower type
        raise BadRequest(f"not a valid GBNF grammar: {error!s:.300}", field) from None
    return from_lark(lark, field)


def _respell_gbnf(piece: re.Match[str]) -> str:
    """Rewrite the GBNF that llguidance's converter misreads into forms that it reads well."""
    if piece["quoted"]:
        return _GBNF_ESCAPE.sub(lambda found: _unescape(found, piece[0][0] == '"'), piece[0])
    if piece["name"]:
        return f"{piece[0]}-" if piece[0] in ("root", "start") else piece[0]
    if piece["dot"]:
        return "(.|[\\n])"
    return " |" if piece["bar"] else "\n" * piece["gap"].count("\n") or " "


def _unescape(escape: re.Match[str], in_string: bool) -> str:
    if escape.lastindex is None:
        char = escape[0][1]
        if char in 'nrt\\"' or (char in "[]" and not in_string) or char.isalnum():
            return escape[0]
    else:
        char = chr(int(escape[escape.lastindex], 16))
    plain = char > "\x7f" or (in_string and char >= " " and char not in '"\\\x7f')
    return char if plain else f"\\x{ord(char):02x}"


def from_structural_tag(spec: str | Mapping[str, Any], tokenizer: Tokenizer, field: str) -> Grammar:
    """Free text in which each trigger leads into a structure: begin, JSON by a schema, end."""
    match _parse_json(spec, field):
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            _check_count(max(len(structures), len(triggers)), "structures or triggers", field)
        case _:
            raise BadRequest(
                'a structural tag needs "structures" and "triggers", both lists. '
                'The newer "format" key is not supported.',
                field,
            )
    rules = []
    for index, structure in enumerate(structures):
        match structure:
            case {"begin": str(begin), "schema": schema, "end": str(end)}:
                fits = [t for t in triggers if t and isinstance(t, str) and begin.startswith(t)]
            case _:
                raise BadRequest(f'structure {index} needs "begin", "schema" and "end".', field)
        if not fits:
            raise BadRequest(f'"begin" of structure {index} starts with no trigger.', field)
        first = _split_special(begin, tokenizer)[0]
        trigger = first if _special_id(first, tokenizer) is not None else min(fits, key=len)
        rest, close = literal(begin.removeprefix(trigger), tokenizer), literal(end, tokenizer)
        rules.append(text_until(f"lead_{index}", trigger, tokenizer))
        rules.append(f"tag_{index}: lead_{index} {rest} {json_rule(schema, field)} {close}")
    tags = " | ".join(f"tag_{index}" for index in range(len(structures)))
    return from_lark("\n".join([f"start: ({tags})* {ANY_TEXT}", *rules]), field)


def from_lark(lark: str, field: str, max_chars: int = MAX_GRAMMAR_CHARS) -> Grammar:
    _check_text(lark, max_chars, field)
    return _from_parts([{"name": "body", "lark_grammar": lark + _LARK_OPTIONS}])


def with_preamble(grammar: Grammar, lark: str) -> Grammar:
    """The grammar inside another, written in Lark, which calls it `@body`."""
    parts = json.loads(grammar.source)["grammars"]
    whole = {"name": "whole", "lark_grammar": lark + _LARK_OPTIONS}
    return _from_parts([whole, *parts])


def json_rule(schema: Any, field: str, strict: bool = True) -> str:
    """The Lark expression for JSON that fits a schema, as far as it can unless `strict`."""
    if not isinstance(schema, Mapping) and schema is not True:
        raise BadRequest(f"a schema must be a JSON object, not {schema!r:.40}.", field)
    try:
        text = json.dumps(
            {} if schema is True else schema, ensure_ascii=False, separators=(",", ":")
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"the schema is not valid JSON: {error!s:.200}", field) from None
    _check_text(text, MAX_GRAMMAR_CHARS, field)
    try:
        return schema_expression(tighten(fit_keywords(upgraded(json.loads(text)), strict)))
    except SchemaError as error:
        raise BadRequest(f"the grammar cannot be enforced: {error}", field) from None
    except RecursionError:
        message = "the grammar is too complex: it nests too deeply. Simplify it."
        raise BadRequest(message, field) from None


def literal(text: str, tokenizer: Tokenizer) -> str:
    """The Lark expression for this text, with its special tokens as those very tokens."""
    pieces = [(piece, _special_id(piece, tokenizer)) for piece in _split_special(text, tokenizer)]
    return " ".join(_quote(piece) if id_ is None else f"<[{id_}]>" for piece, id_ in pieces)


def text_until(name: str, marker: str, tokenizer: Tokenizer) -> str:
    """A Lark rule for any text up to and with the first `marker`."""
    token_id = _special_id(marker, tokenizer)
    if token_id is None:
        return f"{name}[lazy]: {ANY_TEXT} {_quote(marker)}"
    # A parser sees only text, so the marker must not be spelled out before its token comes.
    free = f"{ANY_TEXT} & ~({ANY_TEXT} {_quote(marker)} {ANY_TEXT})"
    return f"{name}: {name.upper()}? <[{token_id}]>\n{name.upper()}: {free}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _special_id(text: str, tokenizer: Tokenizer) -> int | None:
    token_id = tokenizer.added_tokens.get(text)
    return token_id if token_id in tokenizer.special_ids else None


def _split_special(text: str, tokenizer: Tokenizer) -> list[str]:
    special = [t for t, i in tokenizer.added_tokens.items() if i in tokenizer.special_ids]
    present = sorted((token for token in special if token in text), key=len, reverse=True)
    if not present:
        return [text] if text else []
    return [piece for piece in re.split(f"({'|'.join(map(re.escape, present))})", text) if piece]


def _from_parts(parts: Sequence[Mapping[str, str]]) -> Grammar:
    return Grammar(json.dumps({"grammars": parts}, ensure_ascii=False))


def _check_count(count: int, things: str, field: str) -> None:
    if count > MAX_RULES:
        raise BadRequest(f"has {count:,} {things}, and the limit is {MAX_RULES:,}.", field)


def _check_text(text: str, limit: int, field: str) -> None:
    if len(text) > limit:
        raise BadRequest(f"has {len(text):,} characters, and the limit is {limit:,}.", field)
    check_unicode(text, field)


def _parse_json(value: Any, field: str) -> Any:
    if not isinstance(value, str):
        return value
    _check_text(value, MAX_GRAMMAR_CHARS, field)
    try:
        return json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"not valid JSON: {error!s:.200}", field) from None
