"""Each picture lands at its own place in the prompt, in every dialect and with any template."""

import re

import pytest

from ferrule.dialects.anthropic.messages import AnthropicMessages
from ferrule.dialects.responses.dialect import Responses
from ferrule.dialects.responses.store import ResponseStore
from ferrule.dialects.sglang.generate import Generate
from ferrule.utils.errors import BadRequest, ContextOverflow
from tests.support.images import (
    FAMILIES,
    IMAGE,
    TEMPLATE,
    add_image_files,
    data_url,
    front_end,
    in_base64,
    noise,
    request_of,
    requests_of,
    saying,
)

A, B, C = PICTURES = [noise(16, 8), noise(12, 20), noise(32, 32)]  # Qwen keeps these sizes
STORE = ResponseStore(lambda: 0)
CUE = "<turn>assistant\n"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return front_end(add_image_files(tmp_path_factory.mktemp("model"), "qwen3_vl"))


def shown(server, request):
    """The prompt's text, with a letter for each picture."""
    letters = {picture.tobytes(): name for picture, name in zip(PICTURES, "ABC", strict=True)}
    text, done = "", 0
    for image in request.images:
        assert set(request.prompt[image.start : image.end]) == {IMAGE}
        text += server.tokenizer.decode(request.prompt[done : image.start], False)
        text, done = f"{text}[{letters[image.pixels]}]", image.end
    text += server.tokenizer.decode(request.prompt[done:], False)
    return re.sub(r"<\|vision_(start|end)\|>", "", text)


async def chat_shown(server, *messages, **body):
    return shown(server, *await requests_of(server, messages=list(messages), **body))


def block(picture):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(picture)}
    return {"type": "image", "source": source}


def item(picture):
    return {"type": "input_image", "image_url": data_url(picture), "detail": "auto"}


def calling(*ids):
    calls = [{"id": i, "function": {"name": "look", "arguments": "{}"}} for i in ids]
    return {"role": "assistant", "tool_calls": calls}


async def test_every_dialect_makes_the_same_prompt_of_a_turn_and_a_tools_result(qwen):
    chat = [saying("One", "Two", A, "and", B), calling("1")]
    chat += [saying("Seen:", C, role="tool") | {"tool_call_id": "1"}]
    (expected,) = await requests_of(qwen, messages=chat)
    assert re.search(r"One\nTwo\[A\]and\[B\].*Seen:\[C\]", shown(qwen, expected), re.DOTALL)

    one, two, joiner, seen = ({"type": "text", "text": t} for t in ("One", "Two", "and", "Seen:"))
    linked = {"type": "image", "source": {"type": "url", "url": data_url(B)}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [seen, block(C)]}
    turns = [
        {"role": "user", "content": [one, two, block(A), joiner, linked]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    items = [
        {"role": "user", "content": [one, two, item(A), joiner, item(B)]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [seen, item(C)]},
    ]
    for request in (
        *await requests_of(qwen, AnthropicMessages, messages=turns, max_tokens=1),
        *await requests_of(qwen, Responses, STORE, input=items),
    ):
        assert (request.prompt, request.images) == (expected.prompt, expected.images)


@pytest.mark.parametrize("family", FAMILIES)
async def test_generate_takes_text_or_ids_with_placeholders_or_with_all_tokens(tmp_path, family):
    server = front_end(add_image_files(tmp_path, family), FAMILIES[family][3])
    expected, written = await request_of(server, "x", A, "y", B, "z"), FAMILIES[family][1]
    text, whole = f"<turn>user\nx{written}y{written}z</turn>{CUE}", list(expected.prompt)
    prompts = [{"text": text}, {"input_ids": server.tokenizer.encode(text)}]
    prompts += [{"text": server.tokenizer.decode(whole, False)}, {"input_ids": whole}]
    sources = [in_base64(A), {"url": data_url(B)}]
    requests = await requests_of(server, messages=[saying(A, B)], input_ids=whole)
    for prompt in prompts:
        requests += await requests_of(server, Generate, **prompt, image_data=sources)
    for request in requests:
        assert (request.prompt, request.images) == (expected.prompt, expected.images)
    for wrong in (sources[:1], sources * 2):
        with pytest.raises(BadRequest, match=f"^text: The prompt has .* 2 times, for {len(wrong)}"):
            await requests_of(server, Generate, text=text, image_data=wrong)


async def test_a_batch_shares_one_picture_or_has_an_entry_for_each_prompt(qwen):
    async def batch(counts, image_data):
        texts = [f"{n}{'<|image_pad|>' * n}" for n in counts]
        requests = await requests_of(qwen, Generate, text=texts, image_data=image_data)
        return [shown(qwen, request) for request in requests]

    a, b = data_url(A), data_url(B)
    assert await batch([1, 1], a) == ["1[A]", "1[A]"]
    assert await batch([1, 0, 2, 0], [b, None, [a, b], []]) == ["1[B]", "0", "2[A][B]", "0"]
    assert await batch([0, 0], []) == ["0", "0"]
    with pytest.raises(BadRequest, match="image_data: Give 2 values"):
        await batch([1, 1], [a])


async def test_a_pictures_tokens_must_lie_together(qwen):
    with pytest.raises(BadRequest, match="where no picture is"):
        await requests_of(
            qwen, Generate, input_ids=[IMAGE, 5, *[IMAGE] * 7], image_data=data_url(A)
        )


async def test_token_ids_and_pictures_need_no_tokenizer(qwen):
    server = front_end(qwen.checkpoint.folder, skip_tokenizer_init=True)
    (request,) = await requests_of(server, Generate, input_ids=[5, IMAGE], image_data=data_url(A))
    assert (list(request.prompt), request.images[0].start) == ([5, *[IMAGE] * 8], 1)


@pytest.mark.parametrize("family", FAMILIES)
async def test_text_that_spells_image_tokens_stays_text(tmp_path, family):
    server = front_end(add_image_files(tmp_path, family), FAMILIES[family][3])
    spelled = "".join(FAMILIES[family][0][:3])
    plain = await request_of(server, "x" * len(spelled), A, "x" * len(spelled))
    request = await request_of(server, spelled, A, spelled)
    assert request.images == plain.images
    assert [i for i in request.prompt if i >= IMAGE] == [i for i in plain.prompt if i >= IMAGE]
    assert server.tokenizer.decode(request.prompt).count(spelled) == 2
    assert IMAGE not in (await request_of(server, spelled)).prompt


async def test_a_picture_moves_with_its_text_when_turns_are_rearranged(tmp_path):
    # This template shows pictures only in a user's turn.
    template = TEMPLATE.replace("part.type == 'image'", "part.type == 'image' and m.role == 'user'")
    server = front_end(add_image_files(tmp_path, "qwen3_vl", template))
    text = await chat_shown(server, saying("Logo:", A, role="system"), saying(B))
    assert text == f"<turn>user\nLogo:[A]\n\n[B]</turn>{CUE}"
    result = saying(C, role="tool") | {"tool_call_id": "1"}
    text = await chat_shown(server, saying(A), calling("1"), result)
    assert "<tool_response>\n[C]\n" in text
    with pytest.raises(BadRequest, match="0 times for 1 pictures"):
        await chat_shown(server, saying("Draw."), saying(A, role="assistant"), saying("Thanks."))


async def test_a_results_pictures_follow_it_if_the_template_shows_only_its_text(tmp_path):
    calls = (
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    )
    template = TEMPLATE.replace("part.type == 'image'", "part.type == 'image' and m.role == 'user'")
    template = "{{ tools | tojson if tools }}" + template.replace("</turn>", f"{calls}</turn>")
    server = front_end(add_image_files(tmp_path, "qwen3_vl", template))
    pairs = {"1": B, "2": A}.items()
    results = [saying(i, picture, role="tool") | {"tool_call_id": i} for i, picture in pairs]
    text = await chat_shown(server, saying(C), calling("1", "2"), *results)
    assert text.endswith(f"tool\n1</turn><turn>tool\n2</turn><turn>user\n[B][A]</turn>{CUE}")


async def test_a_template_that_reads_only_parts_gets_parts(tmp_path):
    template = TEMPLATE.replace("m.content is string", "false")
    server = front_end(add_image_files(tmp_path, "qwen3_vl", template))
    hello = {"role": "user", "content": "Hello"}
    assert await chat_shown(server, hello) == f"<turn>user\nHello</turn>{CUE}"
    answer = {"role": "assistant", "content": "It is"}
    text = await chat_shown(server, saying(A, "What?"), answer, continue_final_message=True)
    assert text == f"<turn>user\n[A]What?</turn>{CUE}It is"


async def test_truncation_drops_whole_turns_and_never_cuts_a_picture(qwen):
    server = front_end(qwen.checkpoint.folder, context=120, allow_auto_truncate=True)
    reply = {"role": "assistant", "content": "ok"}
    chat = saying(C, "old"), reply, saying(A), reply, saying(B, "new")
    assert re.findall(r"\[.\]|old|new", await chat_shown(server, *chat, max_tokens=4)) == [
        "[A]",
        "[B]",
        "new",
    ]
    text = await chat_shown(server, saying("a" * 99, C, "b" * 99))
    assert re.fullmatch(r"(?s).*a\[C\]b+</turn>.*", text)
    with pytest.raises(ContextOverflow, match="pictures do not fit"):
        await chat_shown(server, saying(C, C))
    with pytest.raises(ContextOverflow):
        await requests_of(server, Generate, text="a" * 99 + "<|image_pad|>", image_data=data_url(C))


def turn(role, *content):
    return [{"role": role, "content": list(content)}]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": turn("user", {"type": "image"})}, "messages[0].content[0].source"),
        ({"messages": turn("user", block(b"no"))}, "messages[0].content[0].source.data"),
        ({"messages": turn("assistant", block(A))}, "messages[0].content[0]"),
        (
            {"messages": turn("user", {"type": "image", "source": {"type": "file"}})},
            "messages[0].content[0].source.type",
        ),
        ({"input": turn("user", item(A), item(b"no"))}, "input[0].content[1].image_url"),
        ({"input": turn("assistant", item(A))}, "input[0].content[0]"),
        (
            {"input": turn("user", {"type": "input_image", "file_id": "file-1"})},
            "input[0].content[0].image_url",
        ),
    ],
)
async def test_a_refusal_names_the_pictures_field(qwen, body, field):
    dialect = (Responses, STORE) if "input" in body else (AnthropicMessages,)
    with pytest.raises(BadRequest) as caught:
        await requests_of(qwen, *dialect, **body, max_tokens=1)
    assert caught.value.field == field
