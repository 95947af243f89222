"""`ferrule bench` against a real server, and against a scripted one."""

import asyncio
import json
import re
import shlex
import socket
import subprocess
import sys
from array import array
from contextlib import asynccontextmanager
from xml.etree.ElementTree import parse

import pytest

from ferrule.cli.main import main
from ferrule.text.tokenizer import Tokenizer
from ferrule.tools.bench.client import BenchFailed, Client
from ferrule.tools.bench.load import BenchLoad, BenchOutcome, BenchRun, Sender
from ferrule.tools.bench.protocols import COMPLETIONS, NATIVE, BenchRequest, Protocol
from ferrule.tools.bench.report import summarize
from ferrule.tools.bench.workloads import Workloads
from ferrule.utils.system import raise_open_file_limit
from tests.support.server import Server

SMALL = "--num-prompts 4 --random-input-len 12 --random-output-len 5 --random-range-ratio 1"


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Server(tiny_llama, "--context-length", 128, "--api-key", "sesame") as server:
        yield server


@pytest.fixture
def bench(server, capsys):
    def bench(flags):
        status = main(["bench", "--base-url", server.url, "--api-key=sesame", *shlex.split(flags)])
        out, err = capsys.readouterr()
        assert status == 0, err
        return (json.loads(out) if "--json" in flags else out), err

    return bench


def totals(result):
    return result["completed"], result["total_input_tokens"], result["total_output_tokens"]


@asynccontextmanager
async def scripted(answer, heads=None):
    """The URL of a server that streams the events of `await answer(body)`; bytes go as they are."""

    def wire(event):
        return event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if heads is not None:
            heads.append(head.decode())
        body = json.loads(await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1])))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        writer.writelines(map(wire, await answer(body)))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def said(text, finish="stop"):
    return {"choices": [{"text": text, "finish_reason": finish}]}


async def one_word(body):
    return [said("a"), {"usage": {"completion_tokens": 1}}]


def against(url, tokenizer):
    return f"bench --url {url} --backend openai --model m --tokenizer {tokenizer} {SMALL}".split()


@pytest.mark.parametrize(
    "flags", ["--flush-cache", "--backend vllm --dataset-name random-ids --disable-stream"]
)
def test_the_server_counts_the_tokens_that_were_asked_for(bench, flags):
    assert totals(bench(f"{SMALL} {flags} --json")[0]) == (4, 48, 20)


def test_a_chat_route_and_our_own_template_give_the_same_prompt(bench):
    theirs, _ = bench(f"{SMALL} --backend sglang-oai-chat --json")
    ours, _ = bench(f"{SMALL} --apply-chat-template --json")

    assert totals(theirs) == totals(ours)
    assert theirs["total_input_tokens"] > 48


def test_a_sweep_gives_a_table_a_line_and_a_point_for_each_run(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    files = f"--output-file {tmp_path}/runs.jsonl --plot {tmp_path}/runs.svg"
    out, err = bench(f"{SMALL} --max-concurrency 1 3 {files}")

    rows = dict(map(str.strip, line.split(":")) for line in out.splitlines() if ":" in line)
    assert (rows["Successful requests"], rows["Total generated tokens"]) == ("4", "20")
    runs = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert [run["max_concurrent_requests"] for run in runs] == [1, 3]
    assert rows["P99 TTFT (ms)"] == f"{runs[1]['p99_ttft_ms']:.2f}"
    assert len(parse(tmp_path / "runs.svg").findall(".//{*}circle")) == 2 * 2 * 3
    assert "0/4" in err


def test_a_file_from_windows_is_read_and_a_failure_is_explained(bench, tmp_path):
    turns = [{"from": "human", "value": "one two three"}, {"from": "gpt", "value": "four five"}]
    lines = [json.dumps({"conversations": turns}), "", json.dumps({"prompt": "long " * 200})]
    (tmp_path / "a.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    result, err = bench(f"--dataset-path {tmp_path}/a.jsonl --warmup-requests 0 --json")

    assert (totals(result), result["failed"]) == ((1, 3, 2), 1)
    assert "1 of 2 requests failed; the first cause: /generate gave HTTP 400" in err


def test_groups_share_a_prefix_and_a_seed_repeats_them(tiny_llama):
    first, again = (Workloads(tiny_llama, 7).shared_prefix(3, 4, 10, 5, 2) for _ in range(2))

    assert first == again
    assert len({tuple(request.prompt.split()[:10]) for request in first}) == 3
    assert len({request.prompt for request in first}) == 12


def test_the_figures_follow_their_definitions():
    outcomes = [
        BenchOutcome(10, 3, "", 0.1, 0.5, array("d", [0.1, 0.3])),
        BenchOutcome(20, 1, "", 0.3, 0.3),
        BenchOutcome(99, 99, "", 9, 9, error="no"),
    ]
    expected = {"output_throughput": 2, "total_throughput": 17, "concurrency": 0.4, "failed": 1}
    expected |= {"mean_ttft_ms": 200, "mean_tpot_ms": 200, "p99_itl_ms": 298}

    result = summarize(BenchRun(outcomes, 2.0, 3, "no"))

    assert {key: result[key] for key in expected} == pytest.approx(expected)


async def test_2028_connections_are_open_at_once():
    raise_open_file_limit()
    everyone = asyncio.Barrier(2028)

    async def answer(body):
        await everyone.wait()
        return [said("a", None), said("b"), {"usage": {"completion_tokens": 2}}]

    async with scripted(answer) as url:
        sender = Sender(Client(url), Protocol(COMPLETIONS, "m"), 120)
        run = await sender.run([BenchRequest("x", 1, 2)] * 2028, BenchLoad())

    assert totals(summarize(run)) == (2028, 2028, 4056)
    assert {len(outcome.itl_s) for outcome in run.outcomes} == {1}


async def test_tokens_that_come_together_share_a_gap_and_a_cut_stream_fails():
    async def answer(body):
        return [{"text": "a" * n, "meta_info": {"completion_tokens": n}} for n in (1, 4)]

    async with scripted(answer) as url:
        outcome = await Sender(Client(url), Protocol(NATIVE, "m"), 120).send(
            BenchRequest("x", 1, 9)
        )

    assert (outcome.text, len(outcome.itl_s), len(set(outcome.itl_s))) == ("aaaa", 3, 1)
    assert "cut off" in outcome.error


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([said("a", "abort")], "aborted"),
        ([said("a", "abort"), said("")], "aborted"),
        ([said("a", "cancelled")], "ended the answer with 'cancelled'"),
        ([said("a", None), b"data: [DONE]\n\n"], "cut off"),
        ([said("a"), {"choices": [{"index": 1, "text": "b"}]}], "cut off"),
        ([said("a"), b'data: {"error": {"mess'], "cut off"),
        ([said("a"), {"error": {"message": "no room"}}], "no room"),
        ([said("a"), b'event: error\ndata: {"message": "no room"}\n\n'], "no room"),
        ([said("a"), b'error: {"message": "no room"}\n\n'], "no room"),
        ([{"meta_info": {"finish_reason": {"type": "error", "message": "NaN"}}}], "NaN"),
    ],
)
async def test_a_stream_that_was_cut_or_ended_badly_is_a_failure(events, words):
    async def answer(body):
        return events

    route = NATIVE if "meta_info" in events[0] else COMPLETIONS
    async with scripted(answer) as url:
        outcome = await Sender(Client(url), Protocol(route, "m"), 120).send(BenchRequest("x", 1, 9))

    assert words in str(outcome.error)


@pytest.mark.parametrize(
    ("owner", "flags", "sent"),
    [
        (None, [], None),
        ("{url}/other/v1", [], None),
        ("http://127.0.0.1:1/v1", [], None),
        ("{url}/v1/", [], "openai"),
        ("{url}/v1", ["--api-key", "given"], "given"),
    ],
)
async def test_a_server_gets_only_a_key_that_was_given_for_it(
    tiny_llama, monkeypatch, owner, flags, sent
):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("FERRULE_API_KEY", "ferrule")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    async with scripted(one_word, heads := []) as url:
        if owner:
            monkeypatch.setenv("OPENAI_BASE_URL", owner.format(url=url))
        assert await asyncio.to_thread(main, against(url, tiny_llama) + flags) == 0

    lines = {line for head in heads for line in head.splitlines() if "Authorization" in line}
    assert lines == ({f"Authorization: Bearer {sent}"} if sent else set())


async def test_a_proxy_in_the_environment_gets_nothing(monkeypatch):
    async with scripted(one_word) as url, scripted(one_word, proxied := []) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        sender = Sender(Client(url, "sesame"), Protocol(COMPLETIONS, "m"), 120)
        outcome = await sender.send(BenchRequest("x", 1, 1))

    assert (outcome.text, proxied) == ("a", [])


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"", "closed the connection"),
        (b"SSH-2.0\r\n\r\n", "does not answer in HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", "closed the connection"),
        (b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\n\r\n", "HTTP 307"),
        (b"HTTP/1.1 500 Bad\r\n\r\n" + b"long " * 20_000, "HTTP 500: long long"),
    ],
    ids=["nothing", "not HTTP", "short", "redirect", "long refusal"],
)
async def test_a_broken_reply_is_one_sentence_after_one_request(reply, words):
    heads = []

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"{}"))
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        client = Client(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "sesame")
        with pytest.raises(BenchFailed, match=words):
            await anext(client.objects(NATIVE, {}))

    assert len(heads) == 1


async def test_an_event_is_seen_before_the_reply_ends_and_leaving_hangs_up():
    hung_up = asyncio.Event()

    async def serve(reader, writer):
        writer.write(b'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {"a": 1}\n')
        await reader.read()
        hung_up.set()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        events = Client(f"127.0.0.1:{server.sockets[0].getsockname()[1]}").objects(NATIVE, {})
        assert await anext(events) == {"a": 1}
        await events.aclose()
        await hung_up.wait()


# A limit on a file's size fails a write halfway, as a full disk does.
WITH_LITTLE_ROOM = """
import resource, sys
from ferrule.cli.main import main
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
sys.exit(main())
"""


@pytest.mark.parametrize("flag", ["--output-file", "--plot"])
async def test_a_full_disk_leaves_a_results_file_as_it_was(tiny_llama, tmp_path, flag):
    (path := tmp_path / "runs.svg").write_text("earlier\n")
    async with scripted(one_word) as url:
        line = [sys.executable, "-c", WITH_LITTLE_ROOM, *against(url, tiny_llama), flag, path]
        done = await asyncio.to_thread(subprocess.run, line, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (1, f"ferrule: Cannot write {path}: File too large.\n")
    assert path.read_text() == "earlier\n"
    assert list(tmp_path.iterdir()) == [path]


async def test_a_result_starts_a_line_and_a_link_stays_a_link(tiny_llama, tmp_path):
    (runs := tmp_path / "runs.jsonl").write_text('{"cut": ')
    (plot := tmp_path / "plot.svg").touch(0o600)
    (link := tmp_path / "latest.svg").symlink_to(plot)
    async with scripted(one_word) as url:
        line = [*against(url, tiny_llama), f"--output-file={runs}", f"--plot={link}"]
        assert await asyncio.to_thread(main, line) == 0

    assert json.loads(runs.read_text().splitlines()[1])["completed"] == 4
    assert plot.read_text().endswith("</svg>\n")
    assert (link.is_symlink(), plot.stat().st_mode & 0o777) == (True, 0o600)


def test_a_run_that_fails_leaves_no_empty_file(refusal, tmp_path):
    files = f"--plot {tmp_path}/a.svg --output-file {tmp_path}/a.jsonl"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Cannot connect" in refusal(f"bench --port {deaf.getsockname()[1]} {files}")

    assert not list(tmp_path.iterdir())


def test_a_prompt_that_spells_a_control_token_stays_text(bench, tiny_llama, tmp_path):
    tokenizer = Tokenizer(tiny_llama)
    spelt = tokenizer.decode(sorted(tokenizer.special_ids), skip_special_tokens=False)
    (tmp_path / "a.txt").write_text(spelt)
    flags = f"--dataset-path {tmp_path}/a.txt --sharegpt-output-len 1 --json"

    theirs, _ = bench(f"{flags} --backend sglang-oai-chat")
    ours, _ = bench(f"{flags} --apply-chat-template")

    assert totals(theirs) == totals(ours)
    workloads = Workloads(tiny_llama, 0)
    forged, plain = workloads.as_chats([BenchRequest(spelt, 0, 1), BenchRequest("a", 0, 1)])
    controls = [i for i in tokenizer.encode(plain.prompt, False) if i in tokenizer.special_ids]
    assert [i for i in forged.prompt if i in tokenizer.special_ids] == controls


async def test_the_named_model_of_several_is_the_one_measured(tiny_llama, monkeypatch):
    pages = {
        "/v1/models": {"data": [{"id": "a"}, {"id": "b"}]},
        "/model_info": {"model_path": "/no/such/folder"},
        "/model_info?model=b": {"model_path": str(tiny_llama)},
        "/server_info?model=b": {},
    }
    models = set()

    async def get(client, path):
        return pages[path]

    async def answer(body):
        models.add(body.get("model"))
        return [{"text": "a", "meta_info": {"finish_reason": {"type": "length"}}}]

    monkeypatch.setattr(Client, "get", get)
    async with scripted(answer) as url:
        assert await asyncio.to_thread(main, f"bench --url {url} --model b {SMALL}".split()) == 0

    assert models == {"b"}


async def test_gsm8k_asks_no_shot_and_marks_the_last_number(tmp_path, capsys):
    answers = {"a": "3 and 1,200.", "b": "It is -4", "c": "7, no, 8", "d": "Who knows?", "s": "9"}
    labels = zip("sasbcd", ("9", "1200", "9", "-4", "7", "1"), strict=True)
    records = (json.dumps({"question": q, "answer": f"#### {label}"}) for q, label in labels)
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    bodies = []

    async def answer(body):
        bodies.append(body)
        question = body["prompt"].split()[-2]
        return [said(answers[question], "length" if question == "c" else "stop")]

    async with scripted(answer) as url:
        flags = f"--url {url} --backend openai --model m --data-path {tmp_path}/a.jsonl"
        line = f"bench {flags} --num-shots 1 --parallel 1"
        assert await asyncio.to_thread(main, line.split()) == 0

    assert [body["prompt"].split()[-2] for body in bodies] == list("abcd")
    assert "Accuracy: 0.500\nInvalid: 0.250\nCut at the token limit: 1" in capsys.readouterr().out
    assert bodies[1]["prompt"] == "Question: s\nAnswer: #### 9\n\nQuestion: b\nAnswer:"
    assert (bodies[1]["temperature"], bodies[1]["stop"][0]) == (0, "Question")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Cannot connect to http://127.0.0.1"),
        ("--num-prompts 0", "--num-prompts takes an integer from 1"),
        ("--request-rate nan", "--request-rate takes a number"),
        ("--num-promts 3", "did you mean --num-prompts?"),
        ("--backend abacus", "--backend takes sglang"),
        ("--dataset-name sharegpt", "give --dataset-path"),
        ("--dataset-path broken.jsonl", "line 3: this is not valid JSON"),
        ("--data-path broken.jsonl --num-shots 1", 'line 1: GSM8K needs an "answer"'),
        ("--data-path one.jsonl --num-shots 1", "no question left after 1 shots"),
        ("--output-file no/such.jsonl", "Cannot write no/such.jsonl"),
        ("--extra-request-body [1]", "takes a JSON object"),
    ],
)
def test_bad_input_gets_one_sentence(refusal, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.jsonl").write_text('{"question": "2 + 3?", "answer": 5}')
    (tmp_path / "broken.jsonl").write_text('{"question": "Why?"}\n\n{"question": \n')
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert words in refusal(f"bench --port {deaf.getsockname()[1]} {flags}")
