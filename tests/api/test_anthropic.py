"""Anthropic's Messages API through its official client, which checks each reply's types."""

import json

import anthropic
import httpx
import httpx2
import pytest
from pydantic import BaseModel
from starlette.responses import JSONResponse

from ferrule.api.auth import TENANT
from ferrule.api.table import AuthenticatedApp, Endpoint
from ferrule.config.settings import Settings
from ferrule.dialects.anthropic.body import MessagesBody
from ferrule.dialects.anthropic.messages import AnthropicMessages
from ferrule.dialects.generation import Generation
from ferrule.engine.input.json_body import convert_body, decode_body
from ferrule.engine.output.events import ABORTED, Delta
from ferrule.protocol.messages import Finish
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, FerruleError
from tests.support.chats import chat_call, chat_parser

TEMPLATE = """
{%- for tool in tools or [] %}{{ 'Tool: ' + tool | tojson + '\\n' }}{% endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + (m.tool_call_id or '') + '\\n' }}
    {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- if reasoning_effort %}{{ 'Effort: ' + reasoning_effort + '\\n' }}{% endif %}
    {%- if thinking_budget %}{{ 'Budget: %d\\n' % thinking_budget }}{% endif %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
TOOLS = [{"name": name, "description": "A clock.", "input_schema": SCHEMA} for name in "fg"]
FUNCTIONS = [
    {"type": "function", "function": {"name": n, "description": "A clock.", "parameters": SCHEMA}}
    for n in "fg"
]
HI = [{"role": "user", "content": "Hi"}]
OUTPUT = (
    "<think>hm, é</think>Sure."
    '<tool_call>\n{"name": "f", "arguments": {"zone": "utc"}}\n</tool_call>'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
)
ASKED = {"model": "m", "max_tokens": 9, "messages": HI, "tools": TOOLS}
STOP = Finish("stop", 2)
both_ways = pytest.mark.parametrize("stream", [False, True])


def text(words):
    return {"type": "text", "text": words}


def client_of(url, **http):
    return anthropic.Anthropic(
        base_url=url,
        api_key="none",
        max_retries=0,
        timeout=120,
        http_client=httpx2.Client(trust_env=False, **http),
        _strict_response_validation=True,
    )


def ask(client, stream, **body):
    if not stream:
        return client.messages.create(**body)
    with client.messages.stream(**body) as events:
        return events.get_final_message()


@pytest.fixture(scope="module")
def processor(smollm, tmp_path_factory):
    (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    return chat_parser(Tokenizer(smollm), path)


def prepared(processor, **body):
    generation = Generation(AnthropicMessages(convert_body(ASKED | body, MessagesBody), processor))
    generation.prepare()
    return generation


def prompt_of(processor, **body):
    return processor.tokenizer.decode(prepared(processor, **body).seq_inputs[0].request.prompt)


def scripted(processor, output=OUTPUT, finish=STOP):
    """A client whose model writes `output`, a character at a time."""

    def answer(request):
        dialect = AnthropicMessages(decode_body(request.read(), MessagesBody), processor)
        (generation := Generation(dialect)).prepare()
        if not dialect.streams:
            body = dialect.encoder.encode(generation.whole([Delta(0, output, finish=finish)]))
            return httpx2.Response(200, content=body, headers={"content-type": "application/json"})
        body, failure = b"", None
        try:
            for delta in (*(Delta(0, char) for char in output), Delta(0, finish=finish)):
                body += b"".join(map(dialect.encode_chunk, generation.chunks(delta)))
        except FerruleError as error:
            failure = error
        return httpx2.Response(200, content=body + dialect.encode_end(failure))

    return client_of("http://localhost", transport=httpx2.MockTransport(answer))


@both_ways
def test_a_reply_is_sorted_into_blocks(processor, stream):
    reply = ask(scripted(processor), stream, **ASKED)

    thinking, said, first, second = reply.content
    assert (thinking.thinking, said.text, reply.stop_reason) == ("hm, é", "Sure.", "tool_use")
    assert [(c.name, c.input) for c in (first, second)] == [("f", {"zone": "utc"}), ("g", {})]
    assert thinking.signature
    assert first.id != second.id


def test_each_block_starts_empty_and_stops_before_the_next(processor):
    events = list(scripted(processor).messages.create(**ASKED, stream=True))

    steps = [(e.type.removeprefix("content_block_"), getattr(e, "index", None)) for e in events]
    blocks = [(step, index) for index in range(4) for step in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    changes = [step for n, step in enumerate(steps) if not n or step != steps[n - 1]]
    assert changes == [("message_start", None), *blocks, *ends]
    starts = [e.content_block for e in events if e.type == "content_block_start"]
    assert (starts[0].thinking, starts[1].text, starts[2].input) == ("", "", {})


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_that_is_sent_back_renders_as_the_model_wrote_it(processor, stream, display):
    thinking = {"type": "adaptive", "display": display}
    reply = ask(scripted(processor), stream, **ASKED, thinking=thinking)
    turn = {"role": "assistant", "content": [block.model_dump() for block in reply.content]}

    assert bool(reply.content[0].thinking) == (display == "summarized")
    assert OUTPUT in prompt_of(processor, messages=[*HI, turn, *HI])


def test_a_cut_call_is_not_offered_to_run(processor):
    cut, length = OUTPUT[: OUTPUT.index("utc")], Finish("length")
    whole, streamed = (ask(scripted(processor, cut, length), s, **ASKED) for s in (False, True))

    assert whole.stop_reason == streamed.stop_reason == "max_tokens"
    assert [block.type for block in whole.content] == ["thinking", "text"]


def test_a_call_that_the_model_breaks_off_is_an_error(processor):
    broken = OUTPUT[: OUTPUT.index("utc")]
    with pytest.raises(anthropic.APIStatusError, match=r"not a whole JSON object.*api_error"):
        ask(scripted(processor, broken), True, **ASKED)
    with pytest.raises(FerruleError, match="not a whole JSON object"):
        prepared(processor).whole([Delta(0, broken, finish=STOP)])


def test_an_aborted_stream_ends_in_an_error(processor):
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        ask(scripted(processor, "So", ABORTED), True, **ASKED)


def test_only_the_client_s_own_stop_strings_are_stop_sequences(processor):
    client = scripted(processor, "So", Finish("stop", "<end of turn>"))
    reply = ask(client, False, **ASKED, stop_sequences=["."])
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)


FORMAT = {"type": "json_schema", "schema": SCHEMA}
CALL = {"type": "tool_use", "id": "t1", "name": "f", "input": {"zone": "<|im_end|>"}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": [text("12"), text("30")]}
THOUGHT = {"type": "thinking", "thinking": "Ask f", "signature": "another server's"}
HISTORY = [
    *HI,
    {"role": "assistant", "content": [THOUGHT, {"type": "redacted_thinking"}, text("So"), CALL]},
    {"role": "user", "content": [RESULT, text("And?") | {"cache_control": {"type": "ephemeral"}}]},
    {"role": "system", "content": [text("Hurry.")]},
]
CHAT_CALL = {"id": "t1", "function": {"name": "f", "arguments": json.dumps(CALL["input"])}}
CHAT_HISTORY = [
    *HI,
    {"role": "assistant", "reasoning_content": "Ask f", "content": "So", "tool_calls": [CHAT_CALL]},
    {"role": "tool", "tool_call_id": "t1", "content": "12\n30"},
    {"role": "user", "content": "And?"},
    {"role": "system", "content": "Hurry."},
]
BRIEF = {"messages": [{"role": "system", "content": "Be brief."}, *HI]}
BEGUN = {"messages": [*HI, {"role": "assistant", "content": "It is"}]}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "cache_salt": "s"}


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        ({"messages": HISTORY}, {"messages": CHAT_HISTORY}),
        ({"system": "Be brief."}, BRIEF),
        ({"system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")]}, BRIEF),
        ({"system": "x-anthropic-billing-header: cch=2;\nBe brief."}, BRIEF),
        (BEGUN, BEGUN | {"continue_final_message": True}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "tool", "name": "g"}}, {"tool_choice": FUNCTIONS[1]}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"output_config": {"format": FORMAT}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "low"},
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "none"},
        ),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking_budget": 1024}},
        ),
        (SAMPLING | {"stop_sequences": ["."]}, SAMPLING | {"stop": "."}),
        ({"metadata": {"user_id": "u"}, "new": 1, "messages": [HI[0] | {"new": 2}]}, {}),
    ],
    ids="-".join,
)
def test_a_conversation_makes_the_request_that_a_chat_makes(processor, body, chat):
    (ours,) = prepared(processor, seed=1, **body).seq_inputs
    (theirs,) = chat_call(processor, **ASKED | {"tools": FUNCTIONS, "seed": 1} | chat).seq_inputs

    for name in set(ours.request.__struct_fields__) - {"call_id"}:
        assert getattr(ours.request, name) == getattr(theirs.request, name), name
    assert ours.text.stop == theirs.text.stop


def test_fields_that_a_chat_lacks_reach_the_prompt(processor):
    def prompt(*later, **body):
        return prompt_of(processor, messages=[*HISTORY, *later], **body)

    def keeping(keep):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        return prompt(*HISTORY[1:], context_management={"edits": edits}).count("Ask f")

    once = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    effort = {"role": "system", "content": [], "output_config": {"effort": "max"}}
    assert "Error: 12" in prompt({"role": "user", "content": [RESULT | {"is_error": True}]})
    assert "cet" in prompt(tools=[TOOLS[0] | {"input_examples": [{"zone": "cet"}]}])
    assert ("Once." in prompt(once), "Once." in prompt(once, *HI)) == (True, False)
    assert "Effort: max" in prompt(effort, output_config={"effort": "low"})
    assert (keeping("all"), keeping({"type": "thinking_turns", "value": 1})) == (2, 1)


def test_a_deferred_tool_is_shown_once_a_result_names_it(processor):
    tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
    found = RESULT | {"content": [{"type": "tool_reference", "tool_name": "g"}]}
    later = [*HISTORY[:2], {"role": "user", "content": [found]}]

    assert prompt_of(processor, tools=tools) == prompt_of(processor, tools=TOOLS[:1])
    assert prompt_of(processor, tools=tools, messages=later) == prompt_of(processor, messages=later)
    assert "The tool g can now be called." in prompt_of(processor, messages=later)


def saying(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"n": 2}, "n"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"lora_path": "a"}, "lora_path"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "x"}]}}, "context_management.edits[0].type"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type"),
        (
            saying(RESULT | {"content": [{"type": "document"}]}),
            "messages[0].content[0].content[0].type",
        ),
        ({"tools": [TOOLS[0] | {"input_schema": {"type": 5}}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (saying({"type": "document", "source": {}}), "messages[0].content[0].type"),
        (saying({"type": "text"}), "messages[0].content[0].text"),
        (saying(CALL), "messages[0].content[0]"),
        (saying(CALL, role="assistant"), "messages"),
        (saying(role="system"), "messages"),
        (
            saying(THOUGHT | {"thinking": "", "signature": "ferrule1:é"}, role="assistant"),
            "messages[0].content[0].signature",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_refused_by_name(processor, body, field):
    with pytest.raises(BadRequest) as caught:
        prepared(processor, **body)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("keys", "tenant"), [({"api_key": "key-a"}, None), ({"tenant_keys": ["a=key-a"]}, "a")]
)
async def test_a_key_comes_in_either_header(keys, tenant):
    async def caller(request):
        return JSONResponse([request.scope[TENANT], request.headers.getlist("authorization")])

    endpoint = Endpoint("user", "POST", "/", caller, error_body=AnthropicMessages.error_body)
    app = AuthenticatedApp([endpoint], Settings(model_path="m", **keys), "127.0.0.1")
    right, wrong = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:

        async def reply(headers):
            return (await http.post("http://localhost/", headers=headers)).json()

        # A router passes on the Authorization header, so that must name the caller.
        basic, bearer = {"authorization": "Basic eA=="}, {"authorization": "Bearer key-a"}
        for headers in (right, right | basic, wrong | bearer):
            assert await reply(headers) == [tenant, ["Bearer key-a"]]
        for headers in (wrong, {"x-api-key": ""}, {}):
            assert (await reply(headers))["error"]["type"] == "authentication_error"


@pytest.fixture(scope="module")
def client(server):
    with client_of(server.url) as client:
        yield client


@both_ways
def test_a_conversation_has_the_tokens_and_the_cached_prefix_of_a_chat(server, client, stream):
    system, messages = f"You answer in few words, and streaming is {stream}.", list(HI)
    chats, cached = server.openai().chat.completions, []
    for turn in range(3):
        # Each dialect has a cache of its own here, so each must find its own earlier turns.
        ours, theirs = ({"seed": turn, "cache_salt": f"{name} {stream}"} for name in "ab")
        blocks = [text(f"x-anthropic-billing-header: cch={turn};"), text(system)]
        body = {"model": "m", "system": blocks, "messages": messages}
        reply = ask(client, stream, **body, max_tokens=12, extra_body=ours)
        told = [{"role": "system", "content": system}, *messages]
        chat = chats.create(model="m", messages=told, max_tokens=12, extra_body=theirs)

        usage, said = reply.usage, reply.content[0].text
        assert (said, reply.stop_reason) == (chat.choices[0].message.content, "max_tokens")
        assert usage.output_tokens == chat.usage.completion_tokens
        assert usage.cache_read_input_tokens == chat.usage.prompt_tokens_details.cached_tokens
        assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
        assert client.beta.messages.count_tokens(**body).input_tokens == chat.usage.prompt_tokens
        cached.append(usage.cache_read_input_tokens)
        messages += [{"role": "assistant", "content": said}, *HI]
    assert 0 == cached[0] < cached[1] < cached[2]
    shared = ask(client, stream, **body | {"messages": told[1:]}, max_tokens=1, extra_body=theirs)
    assert shared.usage.cache_read_input_tokens == (chat.usage.prompt_tokens - 1) // 16 * 16


@both_ways
def test_a_stop_sequence_ends_the_text(client, stream):
    body = {"model": "m", "messages": HI, "max_tokens": 12, "extra_body": {"seed": 3}}
    said = ask(client, stream, **body).content[0].text
    reply = ask(client, stream, **body, stop_sequences=[stop := said[20:28]])

    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert reply.content[0].text == said[:20]


def test_the_client_parses_structured_output(client):
    class Verdict(BaseModel):
        right: bool

    asked = {"model": "m", "messages": HI, "max_tokens": 200, "extra_body": {"seed": 1}}
    reply = client.messages.parse(**asked, output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict)
    assert reply.stop_reason == "end_turn"


def test_max_tokens_is_cut_to_the_room_and_only_a_long_prompt_is_an_error(client):
    def asking(words):
        return {"model": "m", "messages": [{"role": "user", "content": "a" + " a" * words}]}

    spare = 256 - client.messages.count_tokens(**asking(0)).input_tokens
    reply = ask(client, True, **asking(spare - 2), max_tokens=32000, extra_body={"seed": 1})
    assert (reply.usage.output_tokens, reply.stop_reason) == (2, "max_tokens")
    for words in (spare, 999):
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
            ask(client, True, **asking(words), max_tokens=32000)
        error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
        assert error.type == "invalid_request_error"
    assert client.messages.count_tokens(**asking(999)).input_tokens > 999
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.count_tokens(**asking(1) | {"model": "m:adapter"})
