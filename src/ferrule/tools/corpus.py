"""Streams documents from text, JSON Lines and Parquet files, however they were saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

from ferrule.core.errors import StartError
from ferrule.core.flags import either, quoted

FIELDS = (
    *("text", "prompt", "question", "content"),
    *("messages", "conversations", "conversation", "turns", "instruction"),
)
TURN_FIELDS = ("content", "value", "text")
WORDLESS_FIELDS = ("type", "tool_calls", "function_call")  # of an image, or of a call alone
LONGEST_LINE_CHARS = 2**26
LARGEST_ARRAY_CHARS = 2**30  # Unlike JSON Lines, an array is parsed whole.
DEEPEST_LIST = 16
_HEAD_BYTES = 2**16
_DATA_FILE = re.compile(r".*\.(txt|jsonl|ndjson|json|parquet)(\.gz|\.zstd?)?", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")

Records = Iterator[tuple[str, object]]  # each with its place in the file, such as "line 3"


def read_texts(path: Path, field: str | None = None, *, prompts: bool = False) -> Iterator[str]:
    """The documents of a file, or of the data files below a folder. None is blank.

    A record gives its `field`, or else the first of FIELDS that it has. A chat gives all its
    turns, or with `prompts` only the user's first.
    """
    for file in data_files(path):
        for place, record in read_records(file, [field] if field else FIELDS):
            try:
                text = text_of(pick_field(record, field), prompts)
            except ValueError as error:
                raise StartError(f"{file}, {place}: {error}.") from None
            if text and not text.isspace():
                yield text


def data_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in the order of their names."""
    try:
        path.stat()
        if not path.is_dir():
            return [path]
        files = sorted(
            file
            for file in path.rglob("*")
            if _DATA_FILE.fullmatch(file.name)
            and file.name not in _METADATA
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not file.is_dir()
        )
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    if not files:
        raise StartError(f"{path} holds no .txt, .jsonl, .json or .parquet file.")
    return files


def read_records(path: Path, fields: Collection[str]) -> Records:
    """Of a Parquet file, only the columns that `fields` names are read, in any letter case."""
    try:
        with path.open("rb", buffering=_HEAD_BYTES) as file:
            assert isinstance(file, io.BufferedReader)
            mark = file.peek()[:4]
            if mark == b"PAR1":
                yield from _parquet_rows(path, fields)
                return
            stream: io.BufferedReader[Any] = file
            if mark.startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(gzip.GzipFile(fileobj=file), _HEAD_BYTES)
            elif mark == b"\x28\xb5\x2f\xfd":
                unpacked = _pyarrow(path).CompressedInputStream(file, "zstd")
                stream = io.BufferedReader(unpacked, _HEAD_BYTES)
            yield from _parse_lines(path, _lines(path, stream))
    except (OSError, EOFError, zlib.error) as error:
        if reason := getattr(error, "strerror", None):
            raise StartError(f"Cannot read {path}: {reason}.") from None
        raise StartError(f"{path} is cut off or damaged ({quoted(str(error))}).") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-8 text has no zero bytes. In UTF-16 they are half of each space, line end and ASCII
    # letter, while other scripts put a few on the opposite side.
    if head.count(0) <= head.count(b"\n") // 2:
        return "utf-8"

    def likelihood(encoding: str) -> tuple[int, int]:
        text = head.decode(encoding, errors="ignore")
        return text.count("\n") + text.count(" "), len(text.encode("ascii", errors="ignore"))

    return max(("utf-16-le", "utf-16-be"), key=likelihood)


def _lines(path: Path, stream: "io.BufferedReader[Any]") -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    encoding = _encoding(stream.peek())
    # Bad bytes pass as surrogates, so that the error can wait for the line that holds them.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    with io.TextIOWrapper(stream, encoding, errors) as text:
        for number in count(1):
            try:
                line = text.readline(LONGEST_LINE_CHARS + 1)
                if b"\0" in line.encode():
                    raise StartError(f"{path}, line {number}: this holds a NUL, so it is not text.")
            except UnicodeError:
                raise StartError(
                    f"{path}, line {number}: this is not UTF-8 or UTF-16 text."
                ) from None
            if len(line) > LONGEST_LINE_CHARS:
                raise StartError(
                    f"{path}, line {number}: over {LONGEST_LINE_CHARS:,} characters; "
                    "put each document on a line of its own."
                )
            if not line:
                return
            if line := line.lstrip("\ufeff").rstrip():
                yield number, line


def _parse_lines(path: Path, lines: Iterator[tuple[int, str]]) -> Records:
    first = next(lines, None)
    if first is None:
        return
    lines = chain([first], lines)
    named = _DATA_FILE.fullmatch(path.name)
    kind, opening = named[1].lower() if named else "", first[1].lstrip()
    if kind == "parquet":
        raise StartError(f"{path} is not a Parquet file; if it is in Git LFS, run `git lfs pull`.")
    # A line of JSON Lines may be a list, but never a bare bracket.
    if (kind == "json" and opening.startswith("[")) or (kind != "txt" and opening == "["):
        yield from _array_items(path, lines)
    elif "json" in kind or (not kind and re.match(r'(\[\s*)?\{\s*"', opening)):
        for number, line in lines:
            value = _json(path, line, number)
            if isinstance(value, list) and not any(map(role_of, value)):  # records, not one chat
                yield from ((f"line {number}, item {i}", item) for i, item in enumerate(value, 1))
            else:
                yield f"line {number}", value
    else:
        yield from ((f"line {number}", line) for number, line in lines)


def _array_items(path: Path, lines: Iterator[tuple[int, str]]) -> Records:
    text, last = io.StringIO(), 1
    for number, line in lines:
        text.write("\n" * (number - last) + line)
        last = number
        if text.tell() > LARGEST_ARRAY_CHARS:
            raise StartError(f"{path} is too large for one JSON array; save it as JSON Lines.")
    for number, item in enumerate(_json(path, text.getvalue(), 1), 1):
        yield f"item {number}", item


def _json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        number = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "too long or too deep").removesuffix(" at")
        raise StartError(f"{path}, line {number}: this is not valid JSON ({reason}).") from None


def _pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise StartError(
            f"Reading {path} needs pyarrow; run `pip install '.[parquet]'` in Ferrule's checkout."
        ) from None
    return pyarrow


def _parquet_rows(path: Path, fields: Collection[str]) -> Records:
    pyarrow, wanted = _pyarrow(path), {field.lower() for field in fields}
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = [name for name in file.schema_arrow.names if name.lower() in wanted]
            batches = file.iter_batches(256, columns=columns or None)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise StartError(f"{path} is cut off or damaged ({quoted(str(error))}).") from None


def pick_field(record: object, field: str | None) -> object:
    if not isinstance(record, dict):
        return record
    values, names = (record, (field,)) if field else (lower_keys(record), FIELDS)
    if values.keys().isdisjoint(names):
        wanted = quoted(field) if field else either(FIELDS)
        raise ValueError(f"the record has no field {wanted}; it has {quoted(list(record))}")
    return next((values[name] for name in names if values.get(name) not in (None, "")), None)


def lower_keys(record: dict[str, object]) -> dict[str, object]:
    return {name.lower(): value for name, value in record.items()}


def role_of(turn: object) -> str:
    if not isinstance(turn, dict):
        return ""
    return str(turn.get("role") or turn.get("from") or "").strip().lower()


def text_of(value: object, prompts: bool, depth: int = 0) -> str:
    """A string, a chat (a list of turns), or a turn's content (a list of parts)."""
    if value is None:
        return ""
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, and a tokenizer cannot take it.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if not isinstance(value, list) or depth > DEEPEST_LIST:
        raise ValueError(f"{quoted(value)} is neither text nor a list of turns")
    texts = []
    for turn in value:
        role = role_of(turn) or "user"
        if isinstance(turn, dict):
            if turn.keys().isdisjoint((*TURN_FIELDS, *WORDLESS_FIELDS)):
                raise ValueError(f"a turn has no {either(TURN_FIELDS)}, only {quoted(list(turn))}")
            turn = next(filter(None, map(turn.get, TURN_FIELDS)), None)
        if not prompts:
            texts.append(text_of(turn, False, depth + 1))
        elif role in ("user", "human"):
            return text_of(turn, False, depth + 1)
    return "\n".join(filter(None, texts))
