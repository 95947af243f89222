"""A record's prompt and answer are found in each format that the bench reads."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ferrule.tools.bench.files import read_exchanges


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "parquet without a suffix"])
@pytest.mark.parametrize("fields", [("question", "answer"), ("Prompt", "Response")])
def test_the_answer_comes_with_its_prompt(tmp_path, name, fields):
    record, path = {"id": 1, fields[0]: "2 + 3?", fields[1]: 5}, tmp_path / name
    if "parquet" in name:
        pq.write_table(pa.Table.from_pylist([record]), path)
    else:
        path.write_text(json.dumps(record))

    assert [exchange for _, exchange in read_exchanges(path)] == [("2 + 3?", "5")]
