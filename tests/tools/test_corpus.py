"""Each column of a data set is read, adds nothing, or is named as left out."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ferrule.tools.bench.session import read_exchanges
from ferrule.tools.corpus import read_texts


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def save(path, *records):
    if "parquet" in path.name:
        pq.write_table(pa.Table.from_pylist(list(records)), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            dialect = "excel" if path.suffix == ".csv" else "excel-tab"
            writer = csv.DictWriter(file, records[0], dialect=dialect)
            writer.writeheader()
            writer.writerows(records)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


def exchanges(path):
    return [exchange for _, exchange in read_exchanges(path)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "parquet", "a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "columns",
    [
        ("instruction", "input", "output"),
        ("instruction", "context", "response"),
        ("Prompt", "Input", "Completion"),
        ("question", "context", "answer"),
    ],
    ids=["alpaca", "dolly", "completion", "answer"],
)
def test_an_instruction_comes_with_its_input_and_answer(tmp_path, capsys, name, columns):
    rows = [("Add 2 to it.", "2", "4"), ('Say "hi",\n\ntwice.', "", "hi hi")]
    path = save(tmp_path / name, *(dict(zip(columns, row, strict=True)) for row in rows))

    assert exchanges(path) == [("Add 2 to it.\n\n2", "4"), (rows[1][0], "hi hi")]
    assert list(read_texts(path, prompts=True)) == ["Add 2 to it.\n\n2", rows[1][0]]
    assert list(read_texts(path)) == ["Add 2 to it.\n2\n4", f"{rows[1][0]}\nhi hi"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("record", "expected", "left_out"),
    [
        ({"question": "a", "answer": 5}, [("a", "5")], ""),
        ({"input": "a", "output": "b"}, [("a", "b")], ""),
        ({"prompt": ["a", "b"]}, [("a", ""), ("b", "")], ""),
        ({"prompts": ["a", "b"], "response": ["c", "d"]}, [("a", "c"), ("b", "d")], ""),
        ({"prompt": chat("a"), "completion": chat("", "b")[1:]}, [("a", "b")], ""),
        ({"prompt": "a", "messages": chat("a", "b")}, [("a", "b")], ""),
        ({"messages": json.dumps(chat("a", "b"))}, [("a", "b")], ""),
        ({"prompt": "Do x to y", "instruction": "x", "input": "y"}, [("Do x to y", "")], ""),
        ({"instruction": "a", "output": "b", "text": "Q: a A: b"}, [("a", "b")], "'text'"),
        ({"prompt": "a", "messages": chat("b", "c")}, [("a", "")], "'messages'"),
        ({"prompt": "a", "PROMPT": "b"}, [("a", "")], "'PROMPT'"),
        ({"prompt": "a", "system": "b", "id": 0}, [("a", "")], "'system', 'id'"),
        ({"prompt": "a", "context": {"title": "b"}}, [("a", "")], "'context'"),
        ({"prompt": "a", "answer": "b", "output": "c"}, [("a", "b")], "'output'"),
        ({"prompt": "a", "answer": ["b", "c"]}, [("a", "b")], "the answers after the first"),
        ({"turns": ["a", "b"]}, [("a", "")], "the turns after the first exchange"),
        ({"messages": chat("a", "b", "c")}, [("a", "b")], "the turns after the first exchange"),
        (
            {"messages": [{"role": "system", "content": "s"}, {"content": "a", "audio": "b"}]},
            [("a", "")],
            "'messages.audio', the turns before the user's first",
        ),
    ],
)
def test_a_record_gives_its_exchanges_and_names_the_rest_once(
    tmp_path, capsys, record, expected, left_out
):
    path = save(tmp_path / "a.jsonl", record, record)

    assert exchanges(path) == expected * 2
    note = f"{path}, line 1: leaving out {left_out}, here and below.\n"
    assert capsys.readouterr().err == (note if left_out else "")


def test_a_record_with_no_prompt_is_named(tmp_path, capsys):
    path = save(tmp_path / "a.jsonl", {"prompt": "a"}, {"prompt": " ", "answer": "b"})

    assert exchanges(path) == [("a", "")]
    assert "line 2: leaving out records with no prompt" in capsys.readouterr().err


def test_a_document_that_holds_the_other_columns_is_counted_once(tmp_path, capsys):
    record = {"instruction": "Add.", "input": "2 3", "output": "5", "text": "Q: Add. 2 3 A: 5"}

    assert list(read_texts(save(tmp_path / "a.jsonl", record))) == [record["text"]]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("seed", range(40))
def test_no_column_vanishes(tmp_path, capsys, seed):
    rng = random.Random(seed)
    names = "prompt instruction text content messages input context output response system x y"
    columns = ["question", *rng.sample(names.split(), rng.randint(1, 8))]
    record = {name: f"<{name}>" for name in rng.sample(columns, len(columns))}
    path = save(tmp_path / rng.choice(["a.jsonl", "a.csv", "a.parquet"]), record)

    for read in (exchanges, read_texts):
        found, notes = repr(list(read(path))), capsys.readouterr().err
        for name, value in record.items():
            assert (value in found) != (repr(name) in notes), name


@pytest.mark.parametrize(
    "text",
    [
        'prompt\n"One,\ntwo"\nThree, four\n',
        '\ufeff Prompt ;id\r\n"One,\r\ntwo";1\r\n;\r\n\r\nThree, four;2\r\n',
        'My prompts,\n,\nid,prompt\n1, "One,\ntwo"\nid,prompt\n2,"Three, four",\n',
    ],
    ids=["one column", "spreadsheet", "title and joined"],
)
def test_a_table_gives_its_records_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "a.csv").write_bytes(text.encode())

    assert exchanges(path) == [("One,\ntwo", ""), ("Three, four", "")]


@pytest.mark.parametrize("value", [{"prompts": ["a"]}, chat("a"), ["a"]])
def test_an_indented_json_file_may_be_one_record(tmp_path, value):
    (path := tmp_path / "a.json").write_text(json.dumps(value, indent=2))

    assert exchanges(path) == [("a", "")]
