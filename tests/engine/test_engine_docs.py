"""The programs in docs/engine.md run as they are written."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ferrule
from tests.support.local_ray import local_ray_env

PAGE = (Path(__file__).parents[2] / "docs" / "engine.md").read_text()
FIRST, RAY_DATA = re.findall(r"(?s)```python\n(.*?)```", PAGE)

pytestmark = pytest.mark.full


def run(program, folder, **env):
    (folder / "job.py").write_text(program)
    command, env = [sys.executable, "job.py"], os.environ | env
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_first_example(tmp_path):
    assert run(FIRST, tmp_path).startswith(" three")


def test_the_ray_data_job_gives_one_engine_s_answers(tiny_llama, tmp_path):
    questions = [f"What is {n} + {n}?" for n in range(40)]
    lines = (json.dumps({"question": question}) for question in [*questions, "Why? " * 9000])
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    env = local_ray_env(tmp_path) | {"RAY_ADDRESS": "local", "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}'}

    with tempfile.TemporaryDirectory() as folder:  # pytest's is too long for a socket's path
        run(RAY_DATA, tmp_path, MODEL=str(tiny_llama), RAY_TMPDIR=folder, **env)

    files = (tmp_path / "answers").iterdir()
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    with ferrule.Engine(tiny_llama, cpu_threads=1) as engine:
        chats = [[{"role": "user", "content": question}] for question in questions]
        replies = engine.chat(chats, temperature=0, max_tokens=32)
    expected = [reply["choices"][0]["message"]["content"] for reply in replies]
    answers = {row["question"]: row["answer"] for row in rows if not row["error"]}
    assert answers == dict(zip(questions, expected, strict=True))
    assert ["context" in row["error"] for row in rows if row["error"]] == [True]
