"""Reads prompts with their answers from a data set's files."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ferrule.core.errors import StartError
from ferrule.tools import corpus

ANSWER_FIELDS = ("answer", "completion", "response", "output")
ANSWER_ROLES = ("assistant", "gpt")


class Exchange(NamedTuple):
    prompt: str
    answer: str  # empty if the record has none


def read_exchanges(path: Path) -> Iterator[tuple[str, Exchange]]:
    """Each record that has a prompt, after its place, such as "a.jsonl, line 3"."""
    empty = True
    for file in corpus.data_files(path):
        for place, record in _whole_records(file):
            try:
                asked = corpus.pick_field(record, None)
                texts = corpus.text_of(asked, True), corpus.text_of(_answer(record, asked), False)
            except ValueError as error:
                raise StartError(f"{file}, {place}: {error}.") from None
            if texts[0].strip():
                empty = False
                yield (
                    f"{file}, {place}",
                    Exchange(*(text.encode(errors="replace").decode() for text in texts)),
                )
    if empty:
        raise StartError(f"{path} holds no prompt.")


def _whole_records(file: Path) -> corpus.Records:
    if file.suffix.lower() != ".parquet":
        return corpus.read_records(file, None)
    # Parquet is read by columns, and those of prompts leave out the answers.
    columns = zip(corpus.read_records(file, None), corpus.read_records(file, "answer"), strict=True)
    return (
        (place, a | b if isinstance(a, dict) and isinstance(b, dict) else a)
        for (place, a), (_, b) in columns
    )


def _answer(record: object, asked: object) -> object:
    if isinstance(asked, list):
        return [turn for turn in asked if corpus.role_of(turn) in ANSWER_ROLES][:1]
    values = map(record.get, ANSWER_FIELDS) if isinstance(record, dict) else ()
    return next((str(value) for value in values if value is not None), "")
