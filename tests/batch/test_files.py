"""A job's input, output and journal, with no model."""

import json
import random
import sqlite3
from contextlib import closing, contextmanager
from itertools import groupby

import pytest

from ferrule.batch.input import BadRow, InputFile, order_by_prefix, parse_line
from ferrule.batch.journal import FinishedRow, Journal, RowTotals
from ferrule.batch.objects import BatchObject, FileObject
from ferrule.batch.output import OutputFile, reply_line
from ferrule.batch.store import RECORD_BYTES, BatchStore
from ferrule.engine import limits
from ferrule.utils.errors import StartError, Unavailable

LINES = ['{"a": "é\u2028"}', '{"b": 2}']


def read(path):
    with closing(InputFile(path)) as source:
        lines = list(source.lines())
        assert source.rows == len(lines)
        return lines


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("{}\r\n{}\r\n", "utf-8-sig"),
        ("{}\r{}", "utf-8"),
        ("\n \t\n  {}  \n\n{}\n\n", "utf-8"),
        ("\ufeff{}\n\ufeff{}\n", "utf-8"),
        ("{}\r\n{}\r\n", "utf-16"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text, encoding):
    (tmp_path / "in").write_bytes(text.format(*LINES).encode(encoding))

    assert [line.text for line in read(tmp_path / "in")] == LINES


def test_a_line_past_the_limit_is_not_held_and_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 8)
    (tmp_path / "in").write_text(f"{'x' * 200_000}\n\n{LINES[1]}\n")

    long, short = read(tmp_path / "in")

    assert (long, short) == ((0, 1, ""), (1, 3, LINES[1]))
    with pytest.raises(BadRow, match="longer than 8"):
        parse_line(long.text)


def test_an_input_that_is_edited_during_the_job_is_noticed(tmp_path):
    (tmp_path / "in").write_text(LINES[1])
    with closing(InputFile(tmp_path / "in")) as source:
        source.check_unchanged()
        (tmp_path / "in").write_text(LINES[1] * 2)
        with pytest.raises(StartError, match="changed"):
            source.check_unchanged()


@pytest.mark.parametrize("seed", range(5))
def test_rows_with_one_prefix_come_together_and_keep_their_order(seed):
    rng = random.Random(seed)
    kinds = [(rng.choice("ab"), rng.choice("xyz")) for _ in range(200)]
    texts = [f"{outer * 256}{inner * 256}{rng.random()}" for outer, inner in kinds]

    order = list(order_by_prefix(texts))

    assert sorted(order) == list(range(200))
    assert len(list(groupby(order, lambda n: kinds[n][0]))) == 2
    runs = [list(run) for _, run in groupby(order, kinds.__getitem__)]
    assert len(runs) == 6
    assert all(run == sorted(run) for run in runs)


def test_rows_that_share_nothing_or_everything_stay_in_order():
    assert list(order_by_prefix(["z", "b", "", "a"])) == [0, 1, 2, 3]
    assert list(order_by_prefix(["x" * 128] * 3)) == [0, 1, 2]


def test_a_result_is_one_line_for_any_reader():
    text = "a\n\x85\u2028\u2029é"
    (line,) = reply_line("id", {"text": text}, None).decode().splitlines()

    assert json.loads(line)["response"]["body"] == {"text": text}


@contextmanager
def opened(folder):
    with (
        closing(OutputFile(folder / "out", 0o600)) as output,
        closing(Journal(folder / "journal", 0o600)) as journal,
    ):
        journal.attach(output)
        yield journal


@pytest.fixture
def stopped(tmp_path):
    """Row 0 is in the output; rows 1, 2 and 4 wait in the journal."""
    rows = [FinishedRow(n, b"row %d\n" % n, RowTotals(completed=1)) for n in range(5)]
    with opened(tmp_path) as journal:
        journal.save([rows[4], rows[0], rows[2]])
        journal.write_out()
        journal.save([rows[1]])
    assert (tmp_path / "out").read_bytes() == b"row 0\n"
    return tmp_path


def test_a_kill_at_any_byte_of_a_write_loses_and_repeats_nothing(stopped):
    for cut in range(13):
        (stopped / "out").write_bytes(b"row 0\n" + b"row 1\nrow 2\n"[:cut])
        with opened(stopped) as journal:
            assert journal.saved_rows(0, 9) == {1, 2, 4}
    with opened(stopped) as journal:
        journal.write_out()
        assert journal.saved_rows(0, 9) == {4}

    assert (stopped / "out").read_bytes() == b"row 0\nrow 1\nrow 2\n"


@pytest.mark.parametrize(
    "text", [b"row 9\n", b"row", b"row 0\nnote", b"row 0\nrow 1\nrow 2\nrow 4\nnote"]
)
def test_an_output_that_someone_has_changed_is_left_as_it_is(stopped, text):
    (stopped / "out").write_bytes(text)

    with pytest.raises(StartError, match="not overwritten"), opened(stopped):
        pass
    assert (stopped / "out").read_bytes() == text


def test_a_journal_of_a_later_version_or_another_program_is_refused(stopped):
    for pragma, refusal in (("user_version = 2", "version 2"), ("application_id = 7", "is not a")):
        with closing(sqlite3.connect(stopped / "journal")) as database:
            database.execute(f"PRAGMA {pragma}")
        with pytest.raises(StartError, match=refusal):
            Journal(stopped / "journal", 0o600)


def test_a_folder_has_one_user_and_holds_nothing_else(tmp_path):
    with (
        closing(BatchStore(tmp_path / "ours")),
        pytest.raises(Unavailable, match="Another process"),
    ):
        BatchStore(tmp_path / "ours")
    with pytest.raises(StartError, match="holds something else"):
        BatchStore(tmp_path)


def test_an_expired_file_goes_once_no_batch_needs_it(tmp_path, monkeypatch):
    file = FileObject(bytes=3, expires_at=2**40, filename="in", purpose="batch")
    batch = BatchObject(input_file_id=file.id, endpoint="/v1/completions")
    with closing(BatchStore(tmp_path)) as store:
        for name in ("upload-whole", "upload-cut-short"):
            (store.files / name).write_text("abc")
        store.add_file("a", file, store.files / "upload-whole")
        assert store.add_batch("a", batch)
    monkeypatch.setattr("ferrule.batch.store.now", lambda: 2**40)
    with closing(BatchStore(tmp_path)) as store:
        store.sweep()
        assert store.get("a", "file", file.id) is None
        assert [path.name for path in store.files.iterdir()] == [file.id]
        assert store.used_bytes == {"a": 2 * RECORD_BYTES + 3}

        store.end_batch("a", batch)
        store.sweep()
        assert not list(store.files.iterdir())
        assert store.used_bytes == {"a": RECORD_BYTES}
