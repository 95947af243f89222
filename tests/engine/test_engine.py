"""The offline Engine."""

import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule.text import checker
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import Unavailable
from tests.support.checkpoints import write_llama
from tests.support.sentencepiece import write_sentencepiece
from tests.support.server import wait_until
from tests.support.service import children, until

GREEDY = {"temperature": 0, "max_new_tokens": 8}
ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}


def start(folder, **settings):
    positions = {"max_position_embeddings": 131072}
    settings = {"cpu_threads": 1, "json_model_override_args": positions} | settings
    return ferrule.Engine(model_path=folder, **settings)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with start(tiny_llama) as engine:
        yield engine


def test_one_prompt_a_batch_and_a_stream_agree(engine):
    one = engine.generate("Hi", GREEDY)
    batch = engine.generate(["Bye", "Hi"], GREEDY)
    *_, last = engine.generate("Hi", GREEDY, stream=True)
    assert len(one["output_ids"]) == 8
    assert batch[0]["text"] != batch[1]["text"] == one["text"] == last["text"]


def test_an_added_token_with_no_embedding_row_fails_only_its_own_prompts(tmp_path):
    row = Tokenizer(write_sentencepiece(tmp_path, ["<image>"])).token_id("<image>")
    with start(write_llama(tmp_path, vocab_size=row, eos_token_id=2)) as engine:
        assert engine.generate("Hi", GREEDY | {"regex": "yes|no"})["text"] in ("yes", "no")
        with pytest.raises(ferrule.BadRequest, match=f"{row} is not a token id"):
            engine.generate("Hi <image>", GREEDY)
    with pytest.raises(ferrule.StartError, match="--tokenizer-path"):
        start(write_llama(tmp_path, vocab_size=row - 50))


def test_any_event_loop_may_call(engine):
    async def call():
        whole = await engine.async_generate("Hi", GREEDY)
        chunks = [chunk async for chunk in await engine.async_generate("Hi", GREEDY, stream=True)]
        return whole["text"], chunks[-1]["text"], engine.generate("Hi", GREEDY)["text"]

    with ThreadPoolExecutor() as pool:
        texts = {text for each in pool.map(asyncio.run, [call(), call()]) for text in each}
    assert len(texts) == 1


def test_python_values_are_taken_as_their_json(engine):
    params = {"logit_bias": {260: np.float32(100)}, "max_new_tokens": np.int64(2), "stop": ("x",)}
    params["lora_path"] = None
    assert engine.generate(input_ids=np.arange(3), sampling_params=params)["text"] == " the the"
    assert "lora_path" in params


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"input_ids": [49152]}, "input_ids[0]"),
        ({"prompt": "a", "sampling_params": {"top_p": float("nan")}}, "sampling_params.top_p"),
        ({"prompt": "a", "sampling_params": {"stop": object()}}, "sampling_params"),
        ({"prompt": "a", "strem": True}, "strem"),
        ({"prompt": "a", "lora_path": "x"}, "lora_path"),
        ({"prompt": "\ud83d", "stream": True}, "text"),
    ],
)
def test_a_bad_request_raises(engine, arguments, field):
    with pytest.raises(ferrule.BadRequest) as caught:
        engine.generate(**arguments)
    assert caught.value.field == field


async def test_leaving_a_stream_or_cancelling_a_call_aborts_it(engine):
    stream = engine.generate("Hi", ENDLESS, stream=True)
    next(stream)
    assert not engine.flush_cache()
    del stream
    wait_until(engine.flush_cache)

    call = asyncio.create_task(engine.async_generate("Hi", ENDLESS))
    await asyncio.to_thread(wait_until, lambda: not engine.flush_cache())
    call.cancel()
    await asyncio.to_thread(wait_until, engine.flush_cache)


def test_info(engine):
    assert engine.get_model_info()["model_type"] == "llama"
    assert engine.get_server_info()["version"] == ferrule.__version__


def test_shutdown_ends_calls_and_the_worker(tiny_llama):
    before = children()
    with ThreadPoolExecutor() as pool:
        engine = start(tiny_llama)
        call = pool.submit(engine.generate, "Hi", ENDLESS)
        wait_until(lambda: not engine.flush_cache())
        engine.shutdown()
        engine.shutdown()
    assert isinstance(call.exception(), ferrule.Unavailable)
    assert children() == before
    with pytest.raises(ferrule.Unavailable):
        engine.generate("Hi")


def test_a_failed_start_leaves_nothing(tmp_path):
    before = children()
    with pytest.raises(ferrule.StartError, match=r"config\.json"):
        ferrule.Engine(model_path=tmp_path)
    assert children() == before


def test_ids_only_truncation_deltas_and_a_fixed_seed(tiny_llama):
    flags = ("skip_tokenizer_init", "allow_auto_truncate", "incremental_streaming_output")
    settings = dict.fromkeys(flags, True) | {"context_length": 64, "random_seed": 1}
    with start(tiny_llama, **settings) as engine:
        chunks = list(engine.generate(input_ids=[7] * 4, stream=True))
        assert engine.generate(input_ids=[7] * 99)["meta_info"]["prompt_tokens"] == 32
        with pytest.raises(ferrule.BadRequest, match="skip-tokenizer-init"):
            engine.generate("Hi")
    with start(tiny_llama, **settings) as engine:
        whole = engine.generate(input_ids=[7] * 4)
    assert "text" not in whole
    assert len(whole["output_ids"]) == 60
    assert [token for chunk in chunks for token in chunk["output_ids"]] == whole["output_ids"]


FORK = """
import asyncio, gc, os, sys, ferrule
folder, short = sys.argv[1], {"temperature": 0, "regex": "[a-z]{9}"}
engine = ferrule.Engine(folder, cpu_threads=1, memory_pool="own")
expected = engine.generate("Hi", short)["text"]
stream = engine.generate("Hi", {"max_new_tokens": 300, "ignore_eos": True}, stream=True)
next(stream)
worker = engine._service.worker_pid
if not (child := os.fork()):
    calls = [lambda: engine.generate("Hi"), lambda: asyncio.run(engine.async_generate("Hi"))]
    for call in [*calls, engine.flush_cache, lambda: list(stream)]:
        try:
            call()
        except ferrule.Unavailable as error:
            print("after a fork" in str(error))
    engine.shutdown()
    del engine, stream
    gc.collect()
    with ferrule.Engine(folder, cpu_threads=1) as own:
        print(own.generate("Hi", short)["text"] == expected)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert len(list(stream)[-1]["output_ids"]) == 300
assert engine.generate("Hi", short)["text"] == expected
assert engine._service.worker_pid == worker
"""


def test_a_forked_child_is_refused_makes_its_own_engine_and_leaves_the_parent_s(tiny_llama):
    command = [sys.executable, "-c", FORK, tiny_llama]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (0, "True\n" * 5), done.stderr
    assert "Traceback" not in done.stderr


def test_a_script_needs_no_guard_or_shutdown_and_the_import_is_light(tiny_llama):
    script = f"""
import sys, ferrule
assert not {{"asyncio", "msgspec", "numpy"}} & sys.modules.keys()
stream = ferrule.Engine({str(tiny_llama)!r}).generate("Hi", stream=True)
print(len(next(stream)["output_ids"]) > 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"True\n", b"")


async def test_a_grammars_trial_ends_with_its_call_or_with_the_engine(tiny_llama, monkeypatch):
    trials, start_trial = [], checker._start_trial

    def start_stopped():
        (process := start_trial()).send_signal(signal.SIGSTOP)
        trials.append(process)
        return process

    monkeypatch.setattr(checker, "_start_trial", start_stopped)
    with start(tiny_llama) as engine:
        calls = [asyncio.create_task(engine.async_generate("Hi", {"regex": r})) for r in "ab"]
        await until(lambda: len(trials) == 2)
        calls[0].cancel()
        await until(lambda: any(trial.returncode for trial in trials))
    with pytest.raises(Unavailable):
        await calls[1]
    await until(lambda: all(trial.returncode for trial in trials))
