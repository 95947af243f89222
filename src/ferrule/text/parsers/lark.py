"""Collects the rules of a Lark grammar, and spells a syntax's patterns in it."""

import json
import re
from collections.abc import Mapping

from ferrule.text.grammar import ANY_TEXT, literal
from ferrule.text.parsers.syntax import ID, INDEX, NAME, SLOTS, TAG
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest

# The lexer never goes back. So that a call can stand beside a JSON answer, its braces and strings
# are lexemes of their own, as they are in the answer.
_PIECE = re.compile(rf'"{NAME}"|"\w+"|\s+|[{SLOTS}]|{TAG}|[{{\[]|=|.[^\s{SLOTS}"{{<=]*')
_FREE_SLOTS = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}
_MAX_WORK = 1 << 19  # keys, in all the schemas that references and choices expand to


def quoted(text: str) -> str:
    """This very text, never a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def without(*texts: str) -> str:
    """A terminal for any text that holds none of these terminals."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(texts)}) {ANY_TEXT})" if texts else ANY_TEXT


class LarkRules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._literals: dict[str, str] = {}
        self._work = 0

    def __str__(self) -> str:
        return "\n".join(f"{name}: {text}" for (_, text), name in self._names.items())

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            message = "the grammar is too complex: its references and choices expand too far."
            raise BadRequest(f"{message} Simplify it.", "tools")

    def rule(self, expression: str) -> str:
        """Its name. The same expression gets the same rule."""
        return self._names.setdefault(("rule", expression), f"r{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(("terminal", expression), f"T{len(self._names)}")

    def one_of(self, options: list[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def literal(self, text: str) -> str:
        """This text, with its special tokens as those very tokens."""
        if text not in self._literals:
            self._literals[text] = literal(text, self._tokenizer)
        return self._literals[text]

    def markup(self, pattern: str, name: str = "", slots: Mapping[str, str] | None = None) -> str:
        """A pattern, with a tool's name and an expression for each other slot."""
        filled = {**_FREE_SLOTS, **(slots or {}), NAME: quoted(name)}
        filled[f'"{NAME}"'] = quoted(json.dumps(name, ensure_ascii=False))
        parts = []
        for found in _PIECE.finditer(pattern):
            around = pattern[found.start() - 1 : found.start()] + pattern[found.end() :][:1]
            is_optional = found[0].isspace() and not (len(around) == 2 and around.isalpha())
            known = filled.get(found[0])
            parts.append(self.literal(found[0]) + "?" * is_optional if known is None else known)
        return " ".join(parts)

    def first_lexeme(self, marker: str) -> str:
        """As much of a marker's start as one lexeme can match: a special token, or plain text."""
        marker = tag[0] if (tag := re.match(TAG, marker)) else marker
        first = re.match(r'<\[(\d+)\]>|"(?:\\.|[^"\\])*"', self.literal(marker))
        assert first
        return self._tokenizer.token_text(int(first[1])) if first[1] else str(json.loads(first[0]))

    def until(self, text: str, end: str, space: str = "", may_be_empty: bool = True) -> str:
        """The terminal `text`, then `space`, then `end`, which is one lexeme and not in `text`."""
        body = f"(({text}) & {without(quoted(end))}) {quoted(space)}"
        if (token := self.literal(end)).startswith('"'):
            return self.terminal(f"{body} {token}")
        return f"{self.terminal(body)}{'?' * (may_be_empty and not space)} {token}"
