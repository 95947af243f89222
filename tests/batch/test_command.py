"""`ferrule run-batch`: its results, its bad rows, and that nothing which stops it loses a row."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from tokenizers import Tokenizer

from ferrule.batch import runner
from ferrule.batch.journal import Journal, RowTotals
from ferrule.cli.main import main
from tests.support.adapters import write_adapter
from tests.support.batches import SMALLEST, answers, as_jsonl, results_in, row, sampled_rows
from tests.support.checkpoints import with_tokenizer, write_llama
from tests.support.server import EXECUTOR, wait_until

FLAGS = ["--cpu-threads", "1", "--device", "cpu", "--executor", EXECUTOR]
ROWS = sampled_rows(400, max_tokens=8)
# The same command, which also notes each row that it starts. Windows are small, and each row takes
# a while, so that a kill finds the job at work on any machine.
WATCHED = """
import os, sys, time
from ferrule.batch import runner
from ferrule.cli.main import main
runner.WINDOW_ROWS, runner.WRITE_INTERVAL_S, dialect = 150, 0.01, runner.BatchRunner._dialect
def noted(self, one):
    os.write(1, b"%d " % one.line.row)
    time.sleep(0.001)
    while one.line.row >= int(os.environ["WAIT_AT"]) and os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    return dialect(self, one)
runner.BatchRunner._dialect = noted
sys.exit(main())
"""


class Job:
    def __init__(self, folder, rows, model=SMALLEST):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model
        self.journal, self._started = folder / "out.jsonl.resume", folder / "started"
        self.input.write_bytes(as_jsonl(rows))

    def line(self, *flags):
        files = ["-i", self.input, "-o", self.output]
        return list(map(str, ["run-batch", self.model, *files, *FLAGS, *flags]))

    def run(self, *flags):
        assert main(self.line(*flags)) == 0
        return results_in(self.output.read_bytes())

    @contextmanager
    def process(self, wait_at=2**31):
        """It does not get past the row `wait_at` until `gate` is removed."""
        self.gate = self.input.with_name("gate")
        self.gate.touch()
        flags = ("--random-seed", 7, "--max-running-requests", 4)
        command = ["env", f"WAIT_AT={wait_at}", f"GATE={self.gate}", sys.executable, "-c", WATCHED]
        command += self.line(*flags)
        with (
            self._started.open("wb") as log,
            psutil.Popen(command, stdout=log, stderr=subprocess.PIPE, text=True) as process,
        ):
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.kill()

    def started(self):
        return [int(number) for number in self._started.read_bytes().split()]

    def kept(self):
        with closing(Journal(self.journal, 0o600)) as journal:
            return {*range(journal.state.next_row)}, journal.saved_rows(0, 2**31)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished"), ROWS)
    job.results = job.run("--random-seed", 7)
    return job


@pytest.fixture
def copy(finished, tmp_path):
    shutil.copytree(finished.input.parent, tmp_path, dirs_exist_ok=True)
    return Job(tmp_path, ROWS)


def refusal(job, capsys, *flags):
    before = {path: path.read_bytes() for path in (job.input, job.output) if path.is_file()}
    assert main(job.line(*flags)) == 1
    assert {path: path.read_bytes() for path in before} == before
    return capsys.readouterr().err


def test_a_job_that_is_killed_three_times_redoes_only_the_rows_in_flight(finished, tmp_path):
    job, rng = Job(tmp_path, ROWS), random.Random(22)
    kept, waited = set(), 0
    for least in (170, 60, 30):
        with job.process(wait_at=len(ROWS) - 1) as process:
            least = min(least, len(ROWS) - len(kept) - 150)
            wait_until(lambda least=least: len(job.started()) >= least)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        assert not kept & {*job.started()}
        written, waiting = job.kept()
        assert kept <= written | waiting
        kept = written | waiting
        # The feeder holds 2 x 4 + 128 rows, and what it has just handed back may be unsaved.
        assert len({*job.started()} - kept) <= 136
        waited += len(waiting)
    with job.process() as process:
        assert process.wait() == 0, process.stderr.read()

    assert sorted(job.started()) == sorted({*range(len(ROWS))} - kept)
    assert 0 < len(kept) < len(ROWS)
    assert waited > 0
    assert answers(results_in(job.output.read_bytes())) == answers(finished.results)


def test_a_job_goes_on_after_ctrl_c_and_a_full_disk(finished, tmp_path, capsys):
    job = Job(tmp_path, ROWS)
    with job.process(wait_at=200) as process:
        wait_until(lambda: len(job.started()) > 150)
        assert main(job.line()) == 1
        assert "Another command is writing" in capsys.readouterr().err
        process.send_signal(signal.SIGINT)
        job.gate.unlink()
        assert process.wait() == 130
        assert "same command goes on" in process.stderr.read()
    with job.process(wait_at=0) as process:
        wait_until(job.started)
        process.rlimit(psutil.RLIMIT_FSIZE, (job.output.stat().st_size + 20_000,) * 2)
        job.gate.unlink()
        assert process.wait() == 1
        assert f"ferrule: Cannot write {job.output}" in process.stderr.read()
    assert len(results_in(job.output.read_bytes())) < len(ROWS)  # and each line is whole

    assert answers(job.run("--random-seed", 7)) == answers(finished.results)


def test_a_resume_keeps_the_seeds_that_a_job_has_drawn(tmp_path, monkeypatch):
    rows = [row(f"row-{n}", prompt=["Hi"] * 2, max_tokens=8, ignore_eos=True) for n in range(4)]
    job, other = Job(tmp_path, rows), tmp_path / "other"
    with monkeypatch.context() as patch:
        save = runner.BatchRunner._save

        def stop_after_a_row(self, results):
            totals = save(self, results[:1])
            if results:
                raise KeyboardInterrupt
            return totals

        patch.setattr(runner.BatchRunner, "_save", stop_after_a_row)
        assert main(job.line()) == 130
    shutil.copytree(tmp_path, other)

    results = job.run()

    assert answers(Job(other, rows).run()) == answers(results)
    assert len({one["seed"] for one in results}) == 4
    assert len({choice["text"] for _, choices in answers(results) for choice in choices}) == 8


def test_a_resume_on_a_later_day_keeps_the_date_in_the_prompts(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{{ messages[0].content }} {{ strftime_now('%Y') }}"
    )
    messages = [{"role": "user", "content": "Hi"}]
    chat = row(1, "/v1/chat/completions", messages=messages, max_tokens=1, return_token_ids=True)
    job = Job(tmp_path, [chat])
    job.output.touch()
    with closing(Journal(job.journal, 0o600)) as journal:
        journal._commit(began_at=1e9, totals=RowTotals(completed=1))  # It has begun.

    ((_, (choice,)),) = answers(job.run("--chat-template", template))

    tokenizer = Tokenizer.from_file(str(SMALLEST / "tokenizer.json"))
    assert tokenizer.decode(choice["prompt_token_ids"]).endswith("Hi 2001")


def test_each_dialect_answers_and_each_bad_line_costs_only_its_row(tmp_path, capsys):
    chat, limit = [{"role": "user", "content": "Hi"}], {"max_tokens": 3}
    good = [
        row("chat", "/v1/chat/completions", messages=chat, n=2, **limit),
        row("response", "/v1/responses", input="Hi", max_output_tokens=16),
        row(7, prompt="Hi", regex="[ab]{2}"),
    ]
    bad = [
        (b'{"custom_id": "cut", ', None, "invalid_json_line"),
        (b'{"custom_id": "caf\xe9"}', None, "invalid_json_line"),
        (b"[1]", None, "invalid_json_line"),
        (b"[" * 100_000, None, "invalid_json_line"),
        ({"url": "/v1/completions"}, None, "invalid_custom_id"),
        (row("\ud800", prompt="Hi"), None, "invalid_custom_id"),
        (row("chat", prompt="Hi"), "chat", "duplicate_custom_id"),
        (row("url", "/v1/images", prompt="Hi"), "url", "invalid_url"),
        (row("get", prompt="Hi") | {"method": "GET"}, "get", "invalid_method"),
        (row("body") | {"body": "Hi"}, "body", "invalid_request"),
        (row("stream", prompt="Hi", stream=True), "stream", "invalid_request"),
        (row("nan", prompt=float("nan")), "nan", "invalid_request"),
        (row("long", prompt=[5] * 200), "long", "context_length_exceeded"),
        (row("task", "/v1/embeddings", input="Hi"), "task", "invalid_request"),
    ]
    job = Job(tmp_path, [*good, b"", *(line for line, _, _ in bad), row("last", prompt="Hi")])

    results = job.run()

    bodies = [one["response"]["body"] for one in results]
    assert [one["custom_id"] for one in results] == [
        *("chat", "response", 7, *(name for _, name, _ in bad), "last")
    ]
    assert len(ChatCompletion.model_validate(bodies[0]).choices) == 2
    assert Response.model_validate(bodies[1]).usage.output_tokens > 0
    assert set(Completion.model_validate(bodies[2]).choices[0].text) <= {"a", "b"}
    assert [(one["response"]["status_code"], one["error"]) for one in results[:3]] == [
        (200, None)
    ] * 3
    for number, (one, (_, _, code)) in enumerate(zip(results[3:-1], bad, strict=True), 5):
        assert (one["error"]["code"], one["error"]["line"]) == (code, number)
        assert one["error"]["message"].startswith(f"Line {number}: ")
        assert one["response"]["body"]["error"]["message"] == one["error"]["message"]
        assert one["response"]["status_code"] == 400
    assert bodies[-1]["choices"]
    progress = capsys.readouterr().err
    assert all(part in progress for part in ("18/18 rows", "tokens/s", "14 failed", "left"))


def test_shuffled_rows_compute_each_prefix_once(tmp_path):
    rng = random.Random(0)
    prefixes = [[rng.randrange(3, 280) for _ in range(96)] for _ in range(24)]
    prompts = [[*prefix, 3 + n] for prefix in prefixes for n in range(16)]
    rng.shuffle(prompts)
    job = Job(tmp_path, [row(n, prompt=prompt, max_tokens=1) for n, prompt in enumerate(prompts)])

    results = job.run("--max-total-tokens", 320, "--max-running-requests", 2)

    usages = [one["response"]["body"]["usage"] for one in results]
    assert sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) >= 96 * 24 * 15 * 0.98


def test_a_finished_job_is_left_alone_with_settings_that_change_no_answer(copy, tmp_path):
    before = copy.output.read_bytes()
    copy.model = shutil.copytree(SMALLEST, tmp_path / "moved")

    copy.run("--random-seed", 7, "--max-total-tokens", 999, "--speculative-algorithm", "NGRAM")

    assert copy.output.read_bytes() == before


def test_results_of_another_model_or_settings_are_not_mixed(copy, tmp_path, capsys):
    config = json.loads((SMALLEST / "config.json").read_text())
    copy.model = with_tokenizer(write_llama(tmp_path / "other", seed=99, **config), SMALLEST)

    message = refusal(copy, capsys, "--kv-cache-dtype", "fp8", "--context-length", 100)

    changed = ("the checkpoint", "--kv-cache-dtype", "--random-seed (it was 7)", "(it was 160)")
    assert all(name in message for name in changed)


@pytest.mark.full
def test_results_of_another_adapter_of_the_same_name_are_not_mixed(tmp_path, capsys):
    job = Job(tmp_path, [row(1, prompt="Hi", model="tuned")])
    flags = ("--lora-paths", f"tuned={write_adapter(tmp_path / 'adapter', SMALLEST)}")
    assert job.run(*flags)[0]["error"] is None

    write_adapter(tmp_path / "adapter", SMALLEST, seed=1)

    assert "the adapter changed" in refusal(job, capsys, *flags)
    assert "the adapter changed" in refusal(job, capsys)


@pytest.mark.full
def test_a_model_that_fills_in_code_is_the_same_in_another_process(tmp_path):
    job, template = Job(tmp_path, [row(1, prompt="a", suffix="b")]), tmp_path / "markers.json"
    markers = {f"fim_{part}_token": f"<{part}>" for part in ("begin", "middle", "end")}
    template.write_text(json.dumps(markers | {"name": "test", "fim_position": "END"}))
    line = job.line("--completion-template", template)

    assert main(line) == 0
    assert subprocess.run([sys.executable, "-m", "ferrule", *line], check=False).returncode == 0


def test_results_of_another_input_are_not_mixed(copy, capsys):
    copy.input.write_bytes(as_jsonl(ROWS[::-1]))

    assert "results of another input" in refusal(copy, capsys)


def test_deleting_the_output_starts_again(copy):
    copy.output.unlink()
    copy.input.write_bytes(as_jsonl(ROWS[:2]))

    assert [one["custom_id"] for one in copy.run()] == ["row-0", "row-1"]


def test_files_that_belong_to_something_else_are_not_overwritten(tmp_path, capsys):
    job = Job(tmp_path, ROWS[:1])
    job.journal.write_text("My notes, which have this name by chance.")
    assert "is not Ferrule's" in refusal(job, capsys)
    assert job.journal.read_text().startswith("My notes")
    assert not job.output.exists()

    job.journal.rename(job.output)
    assert "not overwritten" in refusal(job, capsys)
    job.output = job.input
    assert "not overwritten" in refusal(job, capsys)
    job.output = tmp_path
    assert "not a regular file" in refusal(job, capsys)


def test_a_start_that_fails_leaves_no_file(tmp_path, capsys):
    job = Job(tmp_path, ROWS[:1], model=tmp_path)

    assert "config.json" in refusal(job, capsys)
    assert list(tmp_path.iterdir()) == [job.input]
