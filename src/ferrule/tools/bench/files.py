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
        for place, record in corpus.read_records(file, corpus.FIELDS + ANSWER_FIELDS):
            try:
                asked = corpus.pick_field(record, None)
                prompt = corpus.text_of(asked, prompts=True)
                answer = corpus.text_of(_answer(record, asked), prompts=False)
            except ValueError as error:
                raise StartError(f"{file}, {place}: {error}.") from None
            if prompt.strip():
                empty = False
                yield f"{file}, {place}", Exchange(prompt, answer)
    if empty:
        raise StartError(f"{path} holds no prompt.")


def _answer(record: object, asked: object) -> object:
    if isinstance(asked, list):
        return [turn for turn in asked if corpus.role_of(turn) in ANSWER_ROLES][:1]
    values = map(corpus.lower_keys(record).get, ANSWER_FIELDS) if isinstance(record, dict) else ()
    return next((str(value) for value in values if value is not None), "")
