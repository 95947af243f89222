"""A damaged corpus or workload is read, or refused in one line."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

from ferrule.tools.bench.gsm8k import read_questions
from ferrule.tools.corpus import read_exchanges, read_texts
from tests.weights.fuzz import damaged_bytes, damaged_json, fuzz

PROBLEM = {"question": "Fähre: 2 + 3?", "answer": "#### 5"}
PARTS = [{"type": "text", "text": "Why?"}, {"type": "image"}]
RECORDS = [
    PROBLEM,
    {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "42"}]},
    {"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "7"}]},
]


def test_a_corpus_a_workload_and_gsm8k(tmp_path):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
    pq.write_table(pa.Table.from_pylist([PROBLEM] * 3), sink := pa.BufferOutputStream())
    files = {
        "a.txt": lines.encode(),
        "a.jsonl": lines.encode(),
        "a.csv": 'id,question,answer\n1,"Fähre:\n2 + 3?",5\n2,"A ""b""?",7\n'.encode(),
        "wide": lines.encode("utf-16"),
        "a.jsonl.gz": gzip.compress(lines.encode(), mtime=0),
        "a.jsonl.zst": pa.compress(lines.encode(), "zstd", asbytes=True),
        "a.parquet": sink.getvalue().to_pybytes(),
    }
    readers = [
        read_texts,
        lambda path: read_texts(path, "question", prompts=True),
        lambda path: (prompt + answer for _, (prompt, answer) in read_exchanges(path)),
        lambda path: (request.prompt for request in read_questions(path, 1, 3, 8)[0]),
    ]

    def case(rng):
        name, data = rng.choice(list(files.items()))
        if rng.random() < 0.5:
            data = damaged_bytes(rng, data)
        else:
            name = rng.choice(["a.json", "a.jsonl", "bare"])
            data = damaged_json(rng, rng.choice([RECORDS, *RECORDS]))
        (tmp_path / name).write_bytes(data)
        assert all(text.strip().encode() for text in rng.choice(readers)(tmp_path / name))

    fuzz(case, 250)
