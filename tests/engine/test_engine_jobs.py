"""The Engine takes any number of prompts, and a row's failure costs only that row."""

import asyncio
import json
import os
import pickle
import signal
import sqlite3
import threading
from itertools import count, islice

import numpy as np
import pytest

import ferrule
from tests.engine.test_engine import ENDLESS, GREEDY, start
from tests.support.server import wait_until
from tests.support.service import children

ONE = {"temperature": 0, "max_new_tokens": 1}


def sizes(small, large):
    return pytest.mark.parametrize("rows", [small, pytest.param(large, marks=pytest.mark.full)])


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    """Over HTTP, it would refuse a sixth sequence."""
    limits = {"max_running_requests": 4, "max_queued_requests": 1, "front_end_memory": 4 << 20}
    with start(tiny_llama, **limits) as engine:
        yield engine


@sizes(300, 5000)
def test_many_prompts_come_back_in_order(engine, rows):
    replies = engine.generate(["Hi" + " a" * (n % 7) for n in range(rows)], ONE)

    assert [reply["meta_info"]["prompt_tokens"] - 1 for reply in replies] == [
        n % 7 for n in range(rows)
    ]


@sizes(6, 300)
def test_each_row_may_have_its_own_grammar(engine, rows):
    replies = engine.generate(["Hi"] * rows, ({"regex": f"{n}"} for n in range(rows)))

    assert [reply["text"] for reply in replies] == [str(n) for n in range(rows)]


@sizes(10, 3000)
def test_many_rows_may_share_a_schema(engine, rows):
    # It is long enough that the rows together pass the limit on one HTTP call.
    schema = {"enum": ["a", "b", *(f"{n} is {'long ' * 20}" for n in range(60))]}
    params = {"json_schema": json.dumps(schema), "temperature": 0, "max_new_tokens": 2}

    replies = engine.generate(["Hi"] * rows, params)

    assert [reply["text"][0] for reply in replies] == ['"'] * rows


@sizes(200, 9000)
async def test_any_number_of_async_calls_wait_their_turn(engine, rows):
    replies = await asyncio.gather(*(engine.async_generate("Hi", ONE) for _ in range(rows)))

    assert len({reply["text"] for reply in replies}) == 1


def test_an_endless_iterator_is_read_as_room_frees_and_on_the_caller_s_thread(engine):
    database, read = sqlite3.connect(":memory:"), count()

    def prompts():
        while True:
            yield database.execute("select 'Hi ' || ?", [next(read)]).fetchone()[0]

    results = engine.generate(prompts(), ONE, as_completed=True)
    done = dict(islice(results, 200))
    del results
    database.close()

    assert all(len(reply["output_ids"]) == 1 for reply in done.values())
    assert len(done) == 200 < next(read) <= 200 + 2 * 136
    wait_until(engine.flush_cache)


def test_failed_rows_are_reported_by_index_and_the_others_are_kept(engine):
    ids = [[5], [5, 49152], [5], 7, [5] * 200_000, [object()], np.array([5])]
    params = [ONE | {"n": 2}, ONE | {"n": 2}, {"top_p": 2}, ONE, ONE, ONE, ONE]

    with pytest.raises(ferrule.RowsFailed, match="5 of 7 rows failed, first row 1") as caught:
        engine.generate(input_ids=ids, sampling_params=params)

    failed = pickle.loads(pickle.dumps(caught.value))
    assert list(failed.errors) == [1, 2, 3, 4, 5]
    assert (failed.field, failed.errors[2].field) == ("input_ids[1][1]", "sampling_params[2].top_p")
    assert [bool(reply) for reply in failed.results] == [True, True, *[False] * 6, True]
    each = dict(engine.generate(input_ids=ids, sampling_params=params, as_completed=True))
    assert (len(each[0]), each[2].field) == (2, "sampling_params[2].top_p")
    assert each[6]["output_ids"] == failed.results[-1]["output_ids"]


def test_a_stream_of_many_numbers_its_choices_and_outlasts_a_bad_row(engine):
    params = [GREEDY | {"n": 2}, {"top_p": 2}, *[GREEDY] * 8]
    last = {}

    with pytest.raises(ferrule.RowsFailed, match="row 1"):
        last.update((c["index"], c) for c in engine.generate(["Hi"] * 10, params, stream=True))

    assert sorted(last) == [0, 1, *range(3, 11)]
    assert {chunk["text"] for chunk in last.values()} == {engine.generate("Hi", GREEDY)["text"]}


@pytest.mark.parametrize("values", [[ONE], iter([ONE])])
def test_too_few_values_are_refused(engine, values):
    with pytest.raises(ferrule.BadRequest, match=r"sampling_params: .* values"):
        engine.generate(["a", "b"], values)


async def test_no_prompts_give_no_results(engine):
    assert engine.generate([]) == engine.generate(input_ids=iter([])) == engine.chat([]) == []
    assert await engine.async_generate([], []) == list(engine.generate([], stream=True)) == []
    assert engine.encode([]) == engine.rerank([]) == []
    assert engine.score("a", [], [5]) == ([], 0)


async def test_arrays_and_iterators_are_batches_too(engine):
    expected = [reply["text"] for reply in engine.generate(["a", "b"], GREEDY)]
    ids = [engine.get_tokenizer().encode(text) for text in "ab"]

    for given in (
        {"prompt": np.array(["a", "b"])},
        {"input_ids": np.array(ids)},
        {"input_ids": iter(ids)},
    ):
        replies = await engine.async_generate(sampling_params=GREEDY, **given)
        assert [reply["text"] for reply in replies] == expected
    assert engine.get_tokenizer().decode(replies[0]["output_ids"]) == expected[0]
    scores, tokens = engine.score(items=(ids[n % 2] for n in range(150)), label_token_ids=[5, 6])
    assert (scores, tokens) == (engine.score(None, ["a", "b"], [5, 6]).scores * 75, 150)


async def test_chat_takes_one_conversation_or_many(engine):
    def growing():
        messages = []
        for text in ("Hi", "Bye"):
            messages += asking(text)
            yield messages

    one = engine.chat(asking("Hi"), max_tokens=8, temperature=0, return_token_ids=True)["choices"][
        0
    ]
    first, second = await engine.async_chat(growing(), GREEDY)
    chunks = engine.chat(asking("Hi"), GREEDY, stream=True)

    assert "<|im_start|>user\nHi" in engine.get_tokenizer().decode(one["prompt_token_ids"], False)
    assert first["choices"][0]["message"] == one["message"]
    assert first["usage"]["prompt_tokens"] < second["usage"]["prompt_tokens"]
    texts = (chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert "".join(texts) == one["message"]["content"]


@pytest.mark.full
def test_a_chat_is_shown_its_tools_and_made_to_call_one(tiny_llama, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{{ tools | tojson }}{{ messages[0].content }}"
    )
    tools = [
        {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
    ]
    with start(tiny_llama, chat_template=template, tool_call_parser="qwen25") as engine:
        params = {"tool_choice": "required", "temperature": 0, "max_tokens": 12}
        reply = engine.chat(asking("Hi"), params, tools=tools, return_token_ids=True)["choices"][0]

        assert "look_up" in engine.get_tokenizer().decode(reply["prompt_token_ids"])
        assert engine.get_tokenizer().decode(reply["token_ids"]).startswith("<tool_call>")


def test_progress_counts_rows_and_failures(engine, capsys):
    engine.generate(["a", "b"], ONE)
    assert not capsys.readouterr().err

    list(engine.generate(["a", 5, "b"], ONE, progress=True, as_completed=True))

    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "tokens/s, 1 failed" in shown


def test_ctrl_c_keeps_the_finished_rows_and_the_engine(engine):
    def interrupt():
        wait_until(lambda: stats.generated_tokens > before + 200)
        os.kill(os.getpid(), signal.SIGINT)

    stats = engine._service.stats
    before, handler = (
        stats.generated_tokens,
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            engine.generate(["Hi", "Hi"], [ONE, ENDLESS])
    finally:
        signal.signal(signal.SIGINT, handler)

    wait_until(engine.flush_cache)
    first, second = caught.value.results
    assert (first["text"], second) == (engine.generate("Hi", ONE)["text"], None)


def test_a_dropped_engine_ends_its_worker_once_its_iterators_are_gone(tiny_llama):
    before = children()
    stream = start(tiny_llama).generate("Hi", ENDLESS, stream=True)
    assert next(stream)
    assert children() > before

    del stream

    assert children() == before
