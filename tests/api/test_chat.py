"""Tool calls and reasoning in a chat's replies, for output that a test dictates."""

import pytest

from ferrule.engine.output import events
from ferrule.engine.output.events import Delta
from ferrule.engine.output.processor import OutputProcessor
from ferrule.engine.output.state import OutputState
from ferrule.engine.router import DpRank
from ferrule.protocol.messages import Finish, Update
from ferrule.text.detokenizer import Detokenizer
from ferrule.text.tokenizer import Tokenizer
from tests.support.chats import chat_call, chat_parser

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
QWEN = "{# <think> <tool_call> #}{{ messages | tojson }}{{ enable_thinking }}"
OUTPUT = (
    "<think>\nhm</think>\n\nSure."
    '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


@pytest.fixture
def chat(tokenizer, tmp_path):
    def chat(template=QWEN, **body):
        (tmp_path / "chat.jinja").write_text(template)
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | body
        return chat_call(chat_parser(tokenizer, tmp_path / "chat.jinja", 999), **body)

    return chat


def whole(call, kind="stop"):
    return call.whole([Delta(0, OUTPUT, finish=Finish(kind))])["choices"][0]


def deltas(call):
    pieces = [*(Delta(0, char) for char in OUTPUT), Delta(0, finish=Finish("stop"))]
    return [chunk["choices"][0]["delta"] for piece in pieces for chunk in call.chunks(piece)]


def test_a_whole_reply_is_sorted_into_its_fields(chat):
    choice = whole(chat())
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("hm", "Sure.")
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "f", "arguments": '{"a": 1}'},
        {"name": "g", "arguments": "{}"},
    ]
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert choice["finish_reason"] == "tool_calls"
    assert whole(chat(), "length")["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("end", "reason"), [('{"a": ', "stop"), ("1}", "tool_calls"), ('"arguments": {', "stop")]
)
def test_a_call_whose_arguments_were_cut_is_not_offered_to_run(chat, stream, end, reason):
    delta = Delta(0, OUTPUT[: OUTPUT.rindex(end)] + end, finish=Finish("stop"))
    reply = [*chat(stream=True).chunks(delta)][-1] if stream else chat().whole([delta])
    assert reply["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("size", [1, 2, 7, len(OUTPUT)])
def test_the_events_are_the_same_however_the_text_is_cut(chat, size):
    (seq_input,) = chat().seq_inputs
    process, joined = OutputProcessor(seq_input).process, []
    pieces = [Delta(0, OUTPUT[at : at + size]) for at in range(0, len(OUTPUT), size)]
    for delta in (*pieces, Delta(0, finish=Finish("stop", 2))):
        for event in process(delta).events:
            if joined and type(event) is type(joined[-1]):
                joined[-1].text += event.text
            else:
                joined.append(event)
    assert joined == [
        events.Started(seq_input.request.prompt, ""),
        events.Reasoning("hm"),
        events.Text("Sure."),
        events.ToolCallStart(0, "f"),
        events.ToolCallArguments(0, '{"a": 1}'),
        events.ToolCallStart(1, "g"),
        events.ToolCallArguments(1, "{}"),
        events.Finished("tool_calls", 2),
    ]


def test_arguments_stream_after_one_delta_with_the_name(chat):
    calls = [call for delta in deltas(chat(stream=True)) for call in delta.get("tool_calls", ())]
    first, *rest = [call for call in calls if call["index"] == 0]
    assert first["function"]["name"] == "f"
    assert len(rest) > 3
    assert not any("id" in call or "name" in call["function"] for call in rest)
    assert "".join(call["function"]["arguments"] for call in (first, *rest)) == '{"a": 1}'


@pytest.mark.parametrize(("streamed", "pieces"), [(True, ["h", "m"]), (False, ["hm"])])
def test_stream_reasoning(chat, streamed, pieces):
    said = deltas(chat(stream=True, stream_reasoning=streamed))
    assert [delta["reasoning_content"] for delta in said if "reasoning_content" in delta] == pieces


def test_parsing_can_be_switched_off(chat):
    choice = whole(chat(tool_choice="none", separate_reasoning=False))
    assert (choice["message"]["content"], choice["finish_reason"]) == (OUTPUT, "stop")


def test_template_variables(chat, tokenizer):
    def ending(**body):
        return tokenizer.decode(chat(**body).seq_inputs[0].request.prompt).rpartition("]")[2]

    assert ending(reasoning_effort="none") == "False"
    assert ending(reasoning_effort="none", chat_template_kwargs={"enable_thinking": 7}) == "7"


@pytest.mark.parametrize(
    ("template", "reasoning", "rest"),
    [
        (QWEN, "\n<think>\nhm, well</think>", "Sure </think>"),
        (QWEN, "<think>cut off in </th", ""),
        (QWEN, "<think>so", "<tool_call>\n{"),
        (QWEN, "", "<the <think>late</think>"),
        (QWEN + "<think>", "hm</think>", "Sure"),
        ("{{ messages }}", "", "<think>hm</think>"),
    ],
)
def test_usage_counts_the_tokens_of_reasoning(chat, tokenizer, template, reasoning, rest):
    call = chat(template)
    sequence = OutputState(call.seq_inputs[0], 0, DpRank(0, 0), Detokenizer(tokenizer))
    sequence.add(Update(0, tokenizer.encode(reasoning) + tokenizer.encode(rest)))
    sequence.end(Finish("length"))
    usage = call.whole([sequence.take()])["usage"]
    assert usage["reasoning_tokens"] == len(tokenizer.encode(reasoning))
    assert usage["completion_tokens_details"] == {"reasoning_tokens": usage["reasoning_tokens"]}


def test_only_the_sequences_of_one_call_share_its_id(chat):
    first, second = ([one.request.call_id for one in chat(n=2).seq_inputs] for _ in range(2))
    assert first[0] == first[1] != second[0]


@pytest.mark.parametrize(("stop", "answer"), [(" ", "Yes"), ("\n", "Yes sir"), ("<", "Yes sir")])
def test_stop_strings_match_in_the_answer_only(chat, tokenizer, stop, answer):
    call = chat(stop=stop)
    sequence = OutputState(call.seq_inputs[0], 0, DpRank(0, 0), Detokenizer(tokenizer))
    tokens = tokenizer.encode(f"<think>\na b\n<c</think>\n\nYes sir{stop}more")
    sequence.end(sequence.add(Update(0, tokens)))
    message = call.whole([sequence.take()])["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("a b\n<c", answer)


def test_a_named_function_is_called_once_even_beside_a_constraint(chat):
    call = chat(tool_choice={"type": "function", "function": {"name": "f"}}, regex="never")
    assert "never" not in call.seq_inputs[0].request.grammar.source
    assert not call.seq_inputs[0].text.reply.parallel
