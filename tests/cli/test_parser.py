"""SGLang's command lines, old and new."""

import logging
import re

import pytest

from ferrule.config.flags import dashed
from ferrule.config.settings import FLAGS, Settings


@pytest.mark.parametrize(
    "line",
    [
        "m --mem-fraction-static 0.5",
        "--mem-fraction 0.5 m",
        "--model-path m --mem-fraction-static=0.5",
        "--model=m --mem-frac .5",
        "--model_path m --mem_fraction_static 5e-1",
        "--model-p m --mem-fraction 0.9 --mem-fraction-static 0.5",
        "m --mem-fraction 0.5 --tp 1 --dp=1 --ep 1 --device auto --kv-cache-dtype bf16 --nnodes 1",
    ],
)
def test_every_spelling_gives_the_same_settings(run, line):
    result = run(f"serve {line}")

    assert result.settings == Settings(model_path="m", mem_fraction_static=0.5)
    assert (result.status, result.lines) == (0, [])


def test_values_reach_the_server(run):
    result = run(
        "serve m --port 0 --context-length 25.6k --max-total-tokens 32Ki --chunked-prefill-size -1 "
        "--stream-output --dtype half --api-key=-a=b --allowed-origins http://a http://b "
        """--allowed-origins http://c --json-model-override-args '{"rope_theta": 1}'"""
    )

    assert result.settings == Settings(
        model_path="m",
        port=0,
        context_length=25600,
        max_total_tokens=32768,
        chunked_prefill_size=-1,
        incremental_streaming_output=True,
        dtype="float16",
        api_key="-a=b",
        allowed_origins=("http://a", "http://b", "http://c"),
        json_model_override_args='{"rope_theta": 1}',
    )


def test_tuning_is_logged_once_in_sglangs_format(run):
    root_handlers = list(logging.getLogger().handlers)
    run("serve m")  # The next run configures the log a second time.

    result = run("serve --cuda-graph-bs 1 2 4 --page-size 64 --trust-remote-code m")

    pattern = r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] Ignoring (\S+): .+\."
    named = sorted(re.fullmatch(pattern, line)[1] for line in result.lines)
    assert named == ["--cuda-graph-bs", "--page-size", "--trust-remote-code"]
    assert result.settings == Settings(model_path="m")
    assert logging.getLogger().handlers == root_handlers


def test_the_log_level_silences_those_lines(run):
    result = run("serve m --page-size 64 --log-level ERROR")

    assert (result.status, result.lines) == (0, [])


def test_every_ignored_flag_is_accepted_and_every_refused_one_is_named(run):
    for flag in FLAGS.values():
        if flag.fate != "used":
            result = run(f"serve m {dashed(flag.names[-1])} {'' if flag.type is bool else 7}")

            (line,) = result.lines
            assert dashed(flag.name) in line
            assert result.status == (flag.fate == "refused")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "No model is given"),
        ("m --pipeline-parallel-size=4", "--pp-size '4' needs pipeline parallelism"),
        ("m --kv-cache-dtype fp8_e5m2", "auto or fp8_e4m3"),
        ("m --disable-raddix-cache", "did you mean --disable-radix-cache?"),
        ("m --zzzzzz", "There is no flag '--zzzzzz'; see --help."),
        ("m --ssl", "could be --ssl-certfile or --ssl-keyfile."),
        ("m --port", "--port: expected one argument."),
        ("m --port 70000", "--port takes an integer from 0 to 65535, not '70000'."),
        ("m --log-requests=yes", "--log-requests"),
        ("m --port 1 other", "'other' belongs to no flag"),
        ("m m", "Two models are named 'm'"),
        ("other --model m", "'other' belongs to no flag"),
        ("m --dtype 'a\nb'", r"not 'a\nb'"),
    ],
)
def test_a_bad_line_gets_one_sentence(refusal, line, words):
    assert words in refusal(f"serve {line}")


@pytest.mark.parametrize(
    "line",
    [
        "serve m --apikey=hunter2",
        "serve m --apikey hunter2",
        "serve m '--api-key hunter2'",
        "serve m -api-key=hunter2",
        "--api-key=hunter2 serve m",
    ],
)
def test_a_slip_beside_a_key_does_not_show_it(refusal, line):
    assert "hunter2" not in refusal(line)


def test_sglangs_variables_are_logged_or_refused(run, refusal, monkeypatch):
    monkeypatch.setenv("SGL_ENABLE_JIT_DEEPGEMM", "False")
    monkeypatch.setenv("SGL_CUTLASS_MOE", "True")
    monkeypatch.setenv("SGLANG_OTHER", "hunter2")
    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "off")

    assert [line.partition("] ")[2] for line in run("serve m").lines] == [
        "Ignoring SGLANG_OTHER: Ferrule does not read it.",
        "Ignoring SGL_CUTLASS_MOE: experts always run in Ferrule's own grouped kernel.",
    ]
    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "true")
    assert "SGLANG_USE_MODELSCOPE needs" in refusal("serve m")
