"""The Responses API through the official client: with scripted output, and on a real server."""

import json
import random
from functools import partial

import httpx2
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from ferrule.dialects.generation import Generation
from ferrule.dialects.responses.body import ResponsesBody
from ferrule.dialects.responses.dialect import Responses
from ferrule.dialects.responses.store import ResponseStore, StoredResponse
from ferrule.engine.input.carried_fields import carry_fields
from ferrule.engine.input.json_body import convert_body, decode_body
from ferrule.engine.output.events import Delta
from ferrule.protocol.messages import Finish
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, Overloaded
from tests.support.chats import chat_parser, chat_prompt
from tests.support.server import Server

TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ " " + m.tool_call_id if m.tool_call_id }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
ZONE = {"type": "object", "properties": {"zone": {"enum": ["utc", "cet"]}}, "required": ["zone"]}
TIME = {"name": "time", "description": "The time.", "parameters": ZONE}
FUNCTION = {"type": "function", **TIME}
TOOLS = [
    FUNCTION,
    {"type": "web_search", "external_web_access": False},
    {"type": "namespace", "name": "clock", "description": "A clock.", "tools": [FUNCTION]},
    {"type": "custom", "name": "patch"},
]
EVENT = TypeAdapter(ResponseStreamEvent)


def spelled(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OUTPUT = "<think>Hm.</think>Sure." + spelled("time", zone="utc")
OUTPUT += spelled("clock__time", zone="cet") + spelled("patch", input='a "b"\né')


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    (path := tmp_path_factory.mktemp("responses") / "chat.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture(scope="module")
def processor(smollm, template):
    return chat_parser(Tokenizer(smollm), template)


@pytest.fixture
def prepare(processor):
    store = ResponseStore(lambda: 20_000)

    def prepare(**body):
        body = convert_body({"input": "Hi"} | body, ResponsesBody)
        generation = Generation(Responses(body, processor, store))
        generation.prepare()
        return generation

    return prepare


@pytest.fixture
def scripted(prepare):
    """The official client, whose model writes `text`, `size` characters at a time."""

    def answer(text, finish, size, request):
        generation = prepare(**json.loads(request.content))
        dialect, last = generation.dialect, partial(Delta, 0, finish=Finish(finish))
        if not dialect.streams:
            return httpx2.Response(200, json=plain(dialect, generation.whole([last(text)])))
        deltas = [*(Delta(0, text[at : at + size]) for at in range(0, len(text), size)), last()]
        chunks = [chunk for delta in deltas for chunk in generation.chunks(delta)]
        return httpx2.Response(200, content=b"".join(map(dialect.encode_chunk, chunks)))

    def scripted(text, finish="stop", size=1):
        http = httpx2.Client(transport=httpx2.MockTransport(partial(answer, text, finish, size)))
        return openai.OpenAI(
            base_url="http://localhost/v1", api_key="none", max_retries=0, http_client=http
        ).responses

    return scripted


def plain(dialect, value):
    return json.loads(dialect.encoder.encode(value))


def prompt(generation):
    return generation.seq_inputs[0].request.prompt.tolist()


def checked_events(text):
    """Each must fit the client's own type, and be named and numbered."""
    events = []
    for number, block in enumerate(text.strip().split("\n\n")):
        name, data = block.split("\n")
        events.append(event := EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
    return events


def without_ids(response):
    return [
        {k: v for k, v in item.to_dict().items() if k not in ("id", "call_id")}
        for item in response.output
    ]


def test_a_whole_reply_has_an_item_for_each_thing_that_the_model_wrote(scripted):
    raw = scripted(OUTPUT).with_raw_response.create(model="m", input="Hi", tools=TOOLS)
    response = Response.model_validate_json(raw.text)
    thought, message, call, namespaced, custom = response.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Sure.")
    assert (call.name, call.namespace, call.arguments) == ("time", None, '{"zone": "utc"}')
    assert (namespaced.name, namespaced.namespace) == ("time", "clock")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a "b"\né')
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert [tool.type for tool in response.tools] == ["function", "namespace", "custom"]


@pytest.mark.parametrize("size", [1, 7, len(OUTPUT)])
def test_a_stream_builds_the_whole_reply_in_the_api_s_order(scripted, size):
    client, ask = scripted(OUTPUT, size=size), {"model": "m", "input": "Hi", "tools": TOOLS}
    with client.with_streaming_response.create(**ask, stream=True) as raw:
        events = checked_events(raw.text())
    names = [event.type.removeprefix("response.") for event in events]
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done"
    call = "output_item.added {0}.delta {0}.done"
    items = [*map(part.format, ["reasoning_text", "output_text"])]
    items += map(call.format, [*["function_call_arguments"] * 2, "custom_tool_call_input"])
    order = f"created in_progress {' output_item.done '.join(items)} output_item.done completed"
    assert [a for a, b in zip(names, [*names[1:], ""], strict=True) if a != b] == order.split()

    response = events[-1].response
    assert without_ids(response) == without_ids(client.create(**ask))
    assert [e.item for e in events if e.type.endswith("item.done")] == response.output
    texts = dict.fromkeys((item.id for item in response.output), "")
    for event in events:
        if hasattr(event, "item_id"):
            assert event.item_id == response.output[event.output_index].id
            texts[event.item_id] += getattr(event, "delta", "")
    assert [*texts.values()] == ["Hm.", "Sure.", '{"zone": "utc"}', '{"zone": "cet"}', 'a "b"\né']
    with client.stream(**ask) as stream:
        assert stream.get_final_response().output_text == "Sure."


@pytest.mark.parametrize(
    ("end", "finish", "reason"),
    [("Su", "length", "max_output_tokens"), ('"ut', "stop", None), ("Su", "abort", None)],
)
def test_a_cut_answer_or_call_is_incomplete(scripted, end, finish, reason):
    client = scripted(OUTPUT[: OUTPUT.index(end)] + end, finish)
    *_, last = client.create(model="m", input="Hi", tools=TOOLS, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", reason)
    assert last.response.output[-1].status == "incomplete"


def test_a_stream_that_fails_before_its_first_token_still_opens_and_ends(prepare):
    events = checked_events(prepare(stream=True).dialect.encode_end(Overloaded("Full.")).decode())
    assert [event.response.status for event in events] == ["in_progress", "in_progress", "failed"]
    assert (events[-1].type, events[-1].response.error.code) == (
        "response.failed",
        "rate_limit_exceeded",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_or_resent_conversation_has_the_prompt_of_the_chat(
    scripted, prepare, processor, stream
):
    client = scripted("<think>Hm.</think>Sure." + spelled("clock__time", zone="utc"))
    tools, question = TOOLS[1:3], [{"role": "user", "content": "Time?"}]
    first = client.create(model="m", input=question, instructions="Old", tools=tools, stream=stream)
    first = [*first][-1].response if stream else first
    call_id = first.output[-1].call_id
    parts = [{"type": "input_text", "text": "12:00", "new_field": 1}]
    result = [{"type": "function_call_output", "call_id": call_id, "output": parts}]

    function = {"name": "clock__time", "arguments": '{"zone": "utc"}'}
    answer = {"role": "assistant", "content": "Sure.", "reasoning_content": "Hm."}
    messages = [
        {"role": "system", "content": "New"},
        *question,
        answer | {"tool_calls": [{"id": call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": "12:00"},
    ]
    flat = TIME | {"name": "clock__time", "description": "A clock.\n\nThe time."}
    expected = chat_prompt(processor, messages, tools=[{"function": flat}])

    ask = partial(prepare, instructions="New", tools=tools, client_metadata={"a": 1})
    resent = [*question, *(item.to_dict() for item in first.output), *result]
    assert prompt(ask(input=resent, store=False)) == expected
    assert prompt(ask(input=result, previous_response_id=first.id)) == expected


def test_a_custom_call_comes_back_as_the_model_wrote_it(prepare, processor):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "a\nb"}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"}
    generation = prepare(input=[{"role": "user", "content": "Hi"}, call, result], tools=TOOLS)
    text = processor.tokenizer.decode(prompt(generation), False)
    assert spelled("patch", input="a\nb") + "<|im_end|>\n<|im_start|>tool c\nDone" in text


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]},
    ],
)
def test_tool_choice_leaves_only_the_tools_that_it_names(prepare, choice):
    def request(**body):
        request = prepare(**body).seq_inputs[0].request
        return request.prompt, request.grammar

    alone = {"tools": TOOLS[-1:], "tool_choice": "auto" if "mode" in choice else choice}
    assert request(tools=TOOLS, tool_choice=choice) == request(**alone) != request(tools=TOOLS)


def test_reasoning_options_reach_the_prompt(prepare, processor):
    quiet = chat_prompt(processor, [{"role": "user", "content": "Hi"}], reasoning_effort="none")
    assert prompt(prepare(reasoning={"effort": "none"})) == quiet != prompt(prepare(reasoning=None))
    user, answer = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    ask = partial(prepare, input=[user, thought, answer, user])
    bare = prompt(prepare(input=[user, answer, user]))
    assert prompt(ask(reasoning={"context": "current_turn"})) == bare != prompt(ask())


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "function", "function": TIME}]}, "tools[0].name"),
        ({"tools": [TOOLS[2] | {"tools": [FUNCTION] * 513}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "n"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(prepare, body, field):
    with pytest.raises(BadRequest) as caught:
        prepare(**body)
    assert caught.value.field == field


def test_a_body_passes_the_router_whole_and_without_the_router_s_defaults():
    body = {"input": "é", "tools": TOOLS, "cache_salt": "s", "metadata": {"a": "b"}, "stream": True}
    sent = json.loads(carry_fields("/v1/responses", json.dumps(body).encode()))
    assert sent.keys() == {"input", "metadata", "stream"}
    forwarded = json.dumps(sent | {"temperature": 1.0, "store": True}).encode()
    assert decode_body(forwarded, ResponsesBody) == convert_body(body, ResponsesBody)


def test_a_long_input_is_counted_while_it_waits_and_is_too_large_to_store(prepare, scripted):
    text = "word " * 5000
    assert prepare(input=text).seq_inputs[0].held_bytes > len(text)
    assert prepare(input=text, store=False).seq_inputs[0].held_bytes < 1000
    client = scripted("Yes.")
    assert [client.create(model="m", input=each).store for each in ("Hi", text)] == [True, False]


@pytest.mark.parametrize("seed", range(4))
def test_the_store_keeps_its_bound_and_one_tenant_evicts_only_its_own(seed):
    rng, store, names, most = random.Random(seed), ResponseStore(lambda: 20_000), [], 0
    store.put("other", "kept", StoredResponse(b"{}", ()))
    store.put("busy", "in use", StoredResponse(b"{}", ()))
    for number in range(300):
        assert store.get("busy", "in use")
        previous = store.get("busy", rng.choice(names[-3:])) if names else None
        turns = (*(previous.turns if previous else ()), bytes(rng.randrange(2, 900)))
        if sum(map(len, turns)) > 12_000:
            turns = turns[-1:]
        assert store.put("busy", str(number), StoredResponse(b"{}", turns))
        names.append(str(number))
        if rng.random() < 0.1:
            store.delete("busy", rng.choice(names[-5:]))
        held = [stored for name in names if (stored := store.get("busy", name))]
        distinct = {id(turn): len(turn) for stored in held for turn in stored.turns}
        assert sum(distinct.values()) + sum(stored.own_bytes for stored in held) <= 20_000
        most = max(most, sum(len(turn) for stored in held for turn in stored.turns))
    assert most > 20_000  # so shared turns counted once
    assert store.get("other", "kept")
    assert store.get("busy", "0") is store.get("busy", "kept") is None


@pytest.fixture(scope="module")
def shared(tiny_llama, template):
    flags = ("--chat-template", template, "--context-length", 1024, "--cpu-threads", 1)
    with Server(tiny_llama, *flags, "--tenant-keys", "a=key-a", "b=key-b") as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_has_the_tokens_and_the_cached_prefix_of_the_chat(shared, stream):
    client, previous = shared.openai("key-a"), None
    messages = [{"role": "system", "content": "Answer at length. " * 10}]
    ask = {"model": "m", "temperature": 0.8, "extra_body": {"seed": 7}}
    for turn in range(3):
        messages.append({"role": "user", "content": f"Question {turn}"})
        chat = client.chat.completions.create(
            **ask,
            messages=messages,
            tools=[{"type": "function", "function": TIME}],
            max_tokens=20,
            prompt_cache_key=f"chat {stream}",
        )
        response = client.responses.create(
            **ask,
            instructions=messages[0]["content"],
            input=messages[-1]["content"],
            previous_response_id=previous,
            tools=[FUNCTION],
            max_output_tokens=20,
            prompt_cache_key=f"responses {stream}",
            stream=stream,
        )
        response = [*response][-1].response if stream else response
        assert response.output_text == chat.choices[0].message.content != ""
        usage, cached = response.usage, response.usage.input_tokens_details.cached_tokens
        assert usage.input_tokens == chat.usage.prompt_tokens
        assert usage.output_tokens == chat.usage.completion_tokens
        assert cached == chat.usage.prompt_tokens_details.cached_tokens
        assert (cached > 64) == (turn > 0)
        messages.append({"role": "assistant", "content": response.output_text})
        previous = response.id


def test_structured_output_and_a_forced_call_fit_their_schemas(shared):
    class Verdict(BaseModel):
        sure: bool

    ask = {"model": "m", "input": "Hi", "temperature": 0, "reasoning": {"effort": "none"}}
    client = shared.openai("key-a").responses
    assert isinstance(client.parse(**ask, text_format=Verdict).output_parsed, Verdict)
    strict = FUNCTION | {"parameters": ZONE | {"additionalProperties": False}, "strict": True}
    choice = {"type": "function", "name": "time"}
    (call,) = client.create(
        **ask, tools=[strict], tool_choice=choice, parallel_tool_calls=False
    ).output
    assert json.loads(call.arguments) in ({"zone": "utc"}, {"zone": "cet"})


def test_only_its_tenant_can_read_continue_or_delete_a_response(shared):
    own, other = (shared.openai(key).responses for key in ("key-a", "key-b"))
    ask = {"model": "m", "input": "Hi", "max_output_tokens": 2}
    response, unstored = own.create(**ask), own.create(**ask, store=False)

    def check_unknown(client, response_id):
        for call in (client.retrieve, client.delete):
            with pytest.raises(openai.NotFoundError):
                call(response_id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.create(**ask, previous_response_id=response_id)

    check_unknown(other, response.id)
    check_unknown(own, unstored.id)
    assert own.retrieve(response.id) == response
    own.delete(response.id)
    check_unknown(own, response.id)


@pytest.mark.parametrize(
    ("key", "body", "code"),
    [
        ("key-a", {"input": "word " * 2000, "stream": True}, "context_length_exceeded"),
        ("key-a", {"input": "Hi", "top_p": 2}, "invalid_request"),
        ("wrong", {"input": "Hi"}, "invalid_api_key"),
    ],
)
def test_an_error_s_code_is_a_string(shared, key, body, code):
    with pytest.raises(openai.APIStatusError) as caught:
        shared.openai(key).responses.create(model="m", **body)
    assert caught.value.response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert caught.value.code == code


@pytest.mark.parametrize("name", ["time", "patch"])
@pytest.mark.parametrize("after", ["Done.", spelled("time", zone="utc")])
def test_a_broken_call_is_incomplete_whatever_follows_it(scripted, name, after):
    broken = spelled(name, zone="utc").replace('"utc"', "utc")
    response = scripted(broken + after).create(model="m", input="Hi", tools=TOOLS)
    assert response.status == "incomplete"
    assert [item.status for item in response.output] == ["incomplete", "completed"]
