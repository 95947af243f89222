"""What waiting prompts and large replies cost a server, in bytes."""

import json
import random
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from msgspec import json as fast_json

from ferrule.dialects import base, encoder
from ferrule.dialects.generation import Generation
from ferrule.dialects.openai.chat import ChatCompletions
from ferrule.dialects.openai.completions import Completions
from ferrule.dialects.sglang.generate import Generate
from ferrule.engine.input.json_body import convert_body
from ferrule.engine.output.events import Delta
from ferrule.protocol.logprobs import PackedLogprobs, pack_logprobs
from ferrule.protocol.messages import Finish
from ferrule.protocol.request import as_tokens
from ferrule.protocol.step import TokenLogprobs
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest
from tests.support.chats import chat_parser
from tests.support.memory import resident_bytes
from tests.support.server import Server, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
PROMPT = [300 + 7 * place % 9000 for place in range(2000)]
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 64}
LARGE_REPLIES = {
    "echo": (TEXT, {"prompt": PROMPT, "echo": True, "logprobs": 64, "max_tokens": 1}),
    "choices": (CHAT, {"messages": HI, "n": 32, "logprobs": True, "top_logprobs": 20}),
    "generate": ("/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2}}),
}
LARGE_REPLIES["choices"][1].update(max_tokens=64, ignore_eos=True)
LARGE_REPLIES["generate"][1].update(SCORED)


@pytest.fixture(scope="module")
def roomy(tiny_llama):
    positions = '{"max_position_embeddings": 65536}'
    flags = ("--cpu-threads", 1, "--front-end-memory", "128M")
    with Server(tiny_llama, "--json-model-override-args", positions, *flags) as server:
        yield server


def send(server, **body):
    """A client that never reads."""
    wire, data = socket.socket(), json.dumps(body).encode()
    wire.settimeout(60)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    wire.connect(("127.0.0.1", server.port))
    wire.sendall(f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return wire


def reset_peak(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return peak_bytes(server)


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LARGE_REPLIES)
def test_a_large_reply_takes_under_three_times_its_json(roomy, name, stream):
    route, body = LARGE_REPLIES[name]
    before = reset_peak(roomy)
    reply = roomy.http.post(route, json=body | {"stream": stream})
    assert len(reply.content) > 2e6
    assert peak_bytes(roomy) - before < 3 * len(reply.content)
    events = reply.text.split("data: ")[1:-1] if stream else [reply.text]
    assert all(fast_json.decode(event.partition("\n")[0]) for event in events)


def test_100_waiting_prompts_of_60000_tokens_take_under_300_mb(roomy):
    process, prompt = psutil.Process(roomy.process.pid), PROMPT * 30
    before, ended = resident_bytes(process), roomy.metric("num_requests_total")
    names = ("num_queue_reqs", "num_running_reqs", "num_requests_total")
    with ExitStack() as stack:
        for first in range(100):
            stack.enter_context(send(roomy, prompt=[first, *prompt], n=4))
        wait_until(lambda: sum(map(roomy.metric, names)) >= ended + 400)
        assert roomy.metric("num_queue_reqs") > 300
        assert resident_bytes(process) - before < 300e6
    roomy.wait_until_idle()


def test_a_reply_holds_its_memory_until_it_is_read_or_its_client_leaves(roomy):
    body = LARGE_REPLIES["echo"][1] | {"logprobs": 128, "prompt": PROMPT * 2}
    # It reserves nearly all that requests may have, and stops at its first token.
    wide = {"prompt": "Hi", "n": 1668, "max_tokens": 4096, "logit_bias": {2: 100}, "stream": True}

    def status():
        with roomy.http.stream("POST", TEXT, json=wide) as reply:
            assert reply.status_code == 200 or reply.headers["retry-after"] == "1"
            return reply.status_code

    with send(roomy, **body) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert status() == 429
        assert roomy.post(TEXT, prompt="Hi")["usage"]["completion_tokens"]
    wait_until(lambda: status() == 200)
    refused = roomy.http.post(TEXT, json=wide | {"n": 4000})
    assert (refused.status_code, "--front-end-memory" in refused.text) == (400, True)
    roomy.wait_until_idle()


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def prepared(processor, dialect, **body):
    generation = Generation(dialect(convert_body(body, dialect.BODY), processor))
    generation.prepare()
    return generation


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (Completions, {"prompt": PROMPT[:9], "echo": True, "logprobs": 2, "n": 2}),
        (Completions, {"prompt": "a\0b" * 20, "echo": True, "return_token_ids": True, "n": 2}),
        (ChatCompletions, {"messages": HI, "logprobs": True, "top_logprobs": 2, "n": 2}),
        (Generate, {"input_ids": [PROMPT[:9]] * 2, "token_ids_logprob": [5]} | SCORED),
    ],
)
def test_a_reply_in_pieces_has_the_bytes_of_a_whole_one(
    tokenizer, monkeypatch, dialect, body, stream
):
    monkeypatch.setattr(base, "BATCH_VALUES", 3)
    monkeypatch.setattr(encoder, "PIECE_BYTES", 50)

    def reply(lazy):
        rng = random.Random(0)
        call = prepared(chat_parser(tokenizer), dialect, **body, rid="r", stream=stream)
        call.dialect.lazy, asked = lazy, call.seq_inputs[0].request.logprobs

        def scores(count):
            tops = ([(rng.randrange(999), -rng.random()) for _ in range(2)] for _ in range(count))
            rows = [TokenLogprobs(-rng.random(), top, [-1.0]) for top in tops]
            return PackedLogprobs(pack_logprobs(rows if asked else []))

        def delta(index, count, first, finish=None):
            ids = as_tokens(rng.sample(range(999), count))
            scored = 8 if first and asked and asked.prompt_start else 0
            return Delta(index, "é\0" * count, ids, scores(count), scores(scored), finish=finish)

        end, writer = Finish("length"), call.dialect.encoder
        if not stream:
            return [*writer.pieces_of(call.whole([delta(n, 7, True, end) for n in range(2)]))]
        parts = [(1, True), (7, False), (1, False), (0, False, end)]
        chunks = (c for part in parts for n in range(2) for c in call.chunks(delta(n, *part)))
        return [piece for chunk in chunks for piece in writer.pieces_of(chunk)]

    whole, lazy = reply(False), reply(True)
    assert len(lazy) > len(whole)
    clocks = re.compile(rb'"(created|e2e_latency)":[^,}]+')
    assert clocks.sub(b"", b"".join(lazy)) == clocks.sub(b"", b"".join(whole))


@pytest.mark.parametrize("unit", ["word ", "龘", "\t\r"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_text_past_the_context_is_not_tokenized_whole(tokenizer, monkeypatch, unit, chat):
    parser, text = chat_parser(tokenizer, context=65536), unit * (2_000_000 // len(unit))
    read, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda *args: read.append(encode(*args)) or read[-1])
    body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    with pytest.raises(BadRequest, match=r"maximum context length.* more than 65536 tokens"):
        prepared(parser, ChatCompletions if chat else Completions, **body)
    assert sum(map(len, read)) < 2 * 65536


@pytest.mark.parametrize("unit", [" international", "<|endoftext|>", "-" * 24 + " "])
def test_a_text_of_long_tokens_that_just_fits_is_taken(tokenizer, unit):
    ids = tokenizer.encode(text := unit * 8000)
    parser = chat_parser(tokenizer, context=len(ids))
    (seq_input,) = prepared(parser, Completions, prompt=text, max_tokens=0).seq_inputs
    assert seq_input.request.prompt.tolist() == ids
