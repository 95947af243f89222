"""The official client, unchanged, against a real model."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.server import Server

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
            "required": ["city"],
        },
    },
}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def client(smollm):
    with Server(smollm, "--served-model-name", "smol", "--context-length", 512) as server:
        yield server.openai()


def test_a_streamed_chat_joins_to_the_whole_reply(client):
    ask = {"model": "smol", "messages": user("What is the capital of France?"), "temperature": 0}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )

    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens >= 16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI retires the route; we do not
def test_a_completion(client):
    reply = client.completions.create(model="smol", prompt="One, two, three,", temperature=0)
    assert reply.choices[0].text.startswith(" four")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id]


def test_parse_gives_an_object(client):
    class Capital(BaseModel):
        city: str
        continent: Literal["Europe", "Asia"]

    question = user("Give the capital of France and its continent, as JSON.")
    reply = client.chat.completions.parse(
        model="smol", messages=question, response_format=Capital, temperature=0, max_tokens=100
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_tool_loop(client, tool_choice):
    messages = user("What is the weather in Paris?")
    ask = {"model": "smol", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    forced = {"tool_choice": tool_choice, "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(messages=messages, **ask, **forced).choices
    with client.chat.completions.stream(messages=messages, **ask, **forced) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls

    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.name == streamed.function.name == "get_weather"
    assert call.function.arguments == streamed.function.arguments
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."}
    (answer,) = client.chat.completions.create(
        messages=[*messages, choice.message, result], **ask, extra_body={"return_token_ids": True}
    ).choices
    # A model this small is not trained on tools, so check what it was shown, not what it says.
    shown = client.post("/detokenize", body={"tokens": answer.prompt_token_ids}, cast_to=object)
    assert shown["text"].endswith("It is snowing in Paris.\n</tool_response>\nassistant\n")
    assert answer.message.content
    assert not answer.message.tool_calls


def test_an_error_is_the_clients_own_exception(client):
    with pytest.raises(openai.BadRequestError, match="49151") as caught:
        client.chat.completions.create(
            model="smol", messages=user("Hi"), stream=True, logit_bias={"49152": -100}
        )
    assert (caught.value.param, caught.value.type) == ("logit_bias", "invalid_request_error")
