"""Turns a data set's records into documents, or into prompts with their answers.

A `_DataRecord` hands out its columns one by one. Whatever no rule took is named on standard error,
so a column that no rule knows cannot vanish.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from ferrule.config.flags import either, quoted
from ferrule.tools.records import UNREAD, column_key, data_files, read_records, role_of
from ferrule.utils.errors import StartError

QUESTIONS = ("prompt", "prompts", "question", "instruction")
CHATS = ("messages", "conversations", "conversation", "turns")
DOCUMENTS = ("text", "content")
INPUTS = ("input", "context")  # what Alpaca's and Dolly's instructions are about
ANSWERS = ("answer", "completion", "response", "output")
SYSTEMS = ("system", "system_prompt")
PROMPTS = (*QUESTIONS, *CHATS, *DOCUMENTS, "input")  # The first that a record fills is its prompt.
COLUMNS = (*PROMPTS, "context", *ANSWERS, *SYSTEMS)
# These often hold the record's other columns again, already put together.
ASSEMBLED = (*DOCUMENTS, *CHATS, "prompt")
TURN_TEXTS = ("content", "value", "text")
TURN_LABELS = ("role", "from", "type")
USERS, ASSISTANTS = ("user", "human"), ("assistant", "gpt", "model")
DEEPEST_LIST = 16
MOST_NAMED = 64  # Some files have a new key in every record.

T = TypeVar("T")


class PromptAndAnswer(NamedTuple):
    prompt: str
    answer: str  # empty if the record has none


class _Turn(NamedTuple):
    role: str  # empty for a bare string
    text: str


def read_texts(path: Path, field: str | None = None, *, prompts: bool = False) -> Iterator[str]:
    """The documents of a file, or of the data files below a folder. None is blank.

    A record gives all its text, or its `field` alone, or with `prompts` what the user asks.
    """
    if prompts:
        return (exchange.prompt for _, exchange in _read(path, field, _exchanges))
    return (text for _, text in _read(path, field, _documents))


def read_exchanges(path: Path) -> Iterator[tuple[str, PromptAndAnswer]]:
    """Each prompt with its answer, after its place, such as "a.jsonl, line 3"."""
    empty = True
    for found in _read(path, None, _exchanges):
        empty = False
        yield found
    if empty:
        raise StartError(f"{path} holds no prompt.")


def _read(
    path: Path, field: str | None, rule: Callable[["_DataRecord"], list[T]]
) -> Iterator[tuple[str, T]]:
    named: set[str] = set()
    for file in data_files(path):
        for where, value in read_records(file, [column_key(field)] if field else COLUMNS):
            place = f"{file}, {where}"
            try:
                record = _DataRecord(value, field)
                items = rule(record)
            except ValueError as error:
                raise StartError(f"{place}: {error}.") from None
            unnamed = (name for name in record.left_out() if name not in named)
            if new := list(islice(unnamed, MOST_NAMED - len(named))):
                named.update(new)
                names = ", ".join(new) + " and more" * (len(named) == MOST_NAMED)
                print(f"{place}: leaving out {names}, here and below.", file=sys.stderr)
            for item in items:
                yield place, item


class _DataRecord:
    """A record's columns that are not blank, and what became of each."""

    def __init__(self, value: object, field: str | None) -> None:
        self._columns: dict[str, tuple[str, object]] = {}  # by key: its name as typed, its value
        self._notes: list[str] = []
        if not isinstance(value, dict):
            value = {"messages" if isinstance(value, list) else "text": value}
        elif all(cell is UNREAD for cell in value.values()):
            self._notes, value = list(value), {}
        else:
            keys = {column_key(name): name for name in value}
            if keys.keys().isdisjoint([column_key(field)] if field else PROMPTS):
                wanted = quoted(field) if field else either(PROMPTS)
                raise ValueError(f"the record has no field {wanted}; it has {quoted(list(value))}")
            if field:  # The user chose this column, so the others need no mention.
                value = {"text": value[field if field in value else keys[column_key(field)]]}
        for name, cell in value.items():
            if _is_blank(cell):
                continue
            if (key := column_key(name)) in self._columns:
                self.note(quoted(name))
            else:
                self._columns[key] = name, cell

    def note(self, left_out: str) -> None:
        self._notes.append(left_out)

    def skip(self, reason: str) -> None:
        """Leaves the whole record out. Its columns go unnamed, since other records use them."""
        self._columns, self._notes = {}, [reason]

    def left_out(self) -> list[str]:
        untaken = (quoted(name) for name, _ in self._columns.values())
        return list(dict.fromkeys([*untaken, *self._notes]))

    def filled(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in self._columns]

    def take(self, key: str) -> list[_Turn]:
        """The column as turns, of which a string is one. Any other shape is an error."""
        name, value = self._columns.pop(key)
        if key in CHATS and isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
            try:
                value = json.loads(value)  # A cell of a table can hold a chat in no other way.
            except (ValueError, RecursionError):
                raise ValueError(f"the chat in {quoted(name)} is not valid JSON") from None
        if not isinstance(value, list):
            return [_Turn("", self._text(name, value))]
        return [_Turn(role_of(turn), self._turn_text(name, turn, 0)) for turn in value]

    def take_if_text(self, key: str) -> list[_Turn]:
        """The same for a column that only adds to the record: an odd shape leaves it out."""
        name, value = self._columns[key]
        if isinstance(value, int | float):
            self._columns[key] = name, str(value)
        try:
            return self.take(key)
        except ValueError:
            self.note(quoted(name))
            return []

    def drop_repeats(self, keys: Sequence[str], text: str) -> None:
        """Drops those of `keys` that `text` was put together from, since they would add nothing.

        Only a repeated question shows that it was: a short input may occur in it by chance.
        """
        cells = {key: self._columns[key][1] for key in self.filled(keys)}
        repeats = [key for key, cell in cells.items() if str(cell).strip() in text]
        if any(key in QUESTIONS for key in repeats):
            for key in repeats:
                del self._columns[key]

    def _text(self, name: str, value: object, depth: int = 0) -> str:
        if value is None:
            return ""
        if isinstance(value, str):
            # JSON can spell half of a surrogate pair, and a tokenizer cannot take it.
            return value if value.isascii() else value.encode(errors="replace").decode()
        if not isinstance(value, list) or depth > DEEPEST_LIST:
            raise ValueError(f"{quoted(value)} is neither text nor a list of turns")
        return "\n".join(filter(None, (self._turn_text(name, part, depth + 1) for part in value)))

    def _turn_text(self, name: str, turn: object, depth: int) -> str:
        """The words of a turn, or of one part of a turn's content."""
        if not isinstance(turn, dict):
            return self._text(name, turn, depth)
        fields = {key.lower(): value for key, value in turn.items()}
        if fields.keys().isdisjoint((*TURN_TEXTS, "type", "tool_calls", "function_call")):
            raise ValueError(f"a turn has no {either(TURN_TEXTS)}, only {quoted(list(turn))}")
        words = next((fields.pop(key) for key in TURN_TEXTS if fields.get(key)), None)
        for key, value in fields.items():
            if key not in TURN_LABELS and not _is_blank(value):
                self.note(quoted(f"{name}.{key}"))
        return self._text(name, words, depth)


def _documents(record: _DataRecord) -> list[str]:
    """All of a record's text as one document, with nothing in it twice."""
    texts = {}
    for key in record.filled(ASSEMBLED):
        if record.filled([key]):
            texts[key] = _joined(record.take(key))
            record.drop_repeats(COLUMNS, texts[key])
    for key in record.filled(COLUMNS):
        texts[key] = _joined(record.take(key) if key in QUESTIONS else record.take_if_text(key))
    order = (*SYSTEMS, *QUESTIONS, *INPUTS, *DOCUMENTS, *CHATS, *ANSWERS)
    document = "\n".join(filter(None, map(texts.get, order)))
    return [document] if document.strip() else []


def _exchanges(record: _DataRecord) -> list[PromptAndAnswer]:
    found = []
    if keys := record.filled(PROMPTS):
        found = _asked(record, keys[0])
    if not found:
        if keys or record.filled(COLUMNS):
            record.skip("records with no prompt")
        return []
    if keys[0] in ASSEMBLED:
        record.drop_repeats((*QUESTIONS, *INPUTS), found[0].prompt)
    inputs = [_joined(record.take_if_text(key)) for key in record.filled(INPUTS)]
    answers = [exchange.answer for exchange in found]
    if not any(answers):
        answers = _answers(record, found)
    return [
        PromptAndAnswer("\n\n".join(filter(None, [prompt, *inputs])), answer)
        for (prompt, _), answer in zip(found, answers, strict=True)
    ]


def _asked(record: _DataRecord, key: str) -> list[PromptAndAnswer]:
    """A chat's first exchange, or each prompt of a list."""
    turns = record.take(key)
    if key not in CHATS and not any(turn.role for turn in turns):
        return [PromptAndAnswer(turn.text, "") for turn in turns if turn.text.strip()]
    first = next((i for i, turn in enumerate(turns) if turn.role in (*USERS, "")), None)
    if first is None or not turns[first].text.strip():
        return []
    replies = [turn.text for turn in turns[first:] if turn.role in ASSISTANTS][:1]
    if first:
        record.note("the turns before the user's first")
    if len(turns) > first + 1 + len(replies):
        record.note("the turns after the first exchange")
    return [PromptAndAnswer(turns[first].text, "".join(replies))]


def _answers(record: _DataRecord, asked: list[PromptAndAnswer]) -> list[str]:
    """One for each prompt: from an answer's column, or from a chat that repeats the prompt."""
    if keys := record.filled(ANSWERS):
        turns = record.take_if_text(keys[0])
        if len(turns) == len(asked):
            return [turn.text for turn in turns]
        if len(asked) == 1 and turns:
            record.note("the answers after the first")
            return [turns[0].text]
        if turns:
            record.note("answers that do not pair up with the prompts")
    elif len(asked) == 1 and (keys := record.filled(CHATS)):
        match _asked(record, keys[0]):
            case [(prompt, answer)] if prompt.strip() == asked[0].prompt.strip():
                return [answer]
        record.note(quoted(keys[0]))
    return [""] * len(asked)


def _joined(turns: list[_Turn]) -> str:
    return "\n".join(turn.text for turn in turns if turn.text)


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {})
