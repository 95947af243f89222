"""An agent's conversation suits any template, and each turn reuses the prefix of the last."""

import json
import random

import pytest

from ferrule.text.tokenizer import Tokenizer
from tests.support.chats import chat_parser, chat_prompt
from tests.support.sentencepiece import write_sentencepiece

CLOCK = {"name": "clock", "parameters": {"properties": {"zone": {"enum": ["utc", "cet"]}}}}
TOOLS = [{"type": "function", "function": CLOCK}]
LISTED = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
    "</tool_call>{% endfor %}"
)
RULES = {
    "anything": "false",
    "system first": "m.role == 'system' and not loop.first",
    "no system": "m.role == 'system'",
    "user first": "m.role == 'assistant' and loop.index0 == (messages[0].role == 'system')",
    "alternate": "not loop.first and m.role == loop.previtem.role != 'tool'",
    "no user after a result": "not loop.first and (loop.previtem.role, m.role) == ('tool', 'user')",
    "one call": "m.tool_calls | length > 1",
    "no results": "m.role == 'tool'",
}
RULES["reasoning"] = "m.role == 'assistant' and m.reasoning_content is undefined"
RULES["all of these"] = " or ".join(f"({rule})" for rule in RULES.values())


def template(refuses="false", head=LISTED, calls=CALLS):
    return (
        f"{head}{{% for m in messages %}}{{% if {refuses} %}}{{{{ raise_exception('no') }}}}"
        f"{{% endif %}}[{{{{ m.role }}}}]{{{{ m.content }}}}{calls}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


@pytest.fixture
def renderer(tmp_path):
    def renderer(source):
        parser = chat_parser(Tokenizer(write_sentencepiece(tmp_path, chat_template=source)))
        return lambda chat, **body: parser.tokenizer.decode(chat_prompt(parser, chat, **body))

    return renderer


def say(role, text):
    return {"role": role, "content": text}


def exchange(*words):
    """A turn with a call for each word, and their results."""
    calls = [
        {"id": word, "function": {"name": "clock", "arguments": json.dumps({"zone": f"{word}?"})}}
        for word in words
    ]
    results = [say("tool", f"{word}!") | {"tool_call_id": word} for word in words]
    return [{"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize("rule", RULES)
def test_any_order_of_roles_is_served_with_all_of_its_text(renderer, rule):
    render, rng = renderer(template(RULES[rule])), random.Random(0)
    for _ in range(15):
        chat, texts = [], []
        for n in range(rng.randint(1, 6)):
            if (role := rng.choice(["system", "developer", "user", "assistant", None])) is None:
                words = [f"w{n}{k}" for k in range(rng.randint(1, 2))]
                chat += exchange(*words)
                texts += [word + mark for word in words for mark in "?!"]
            else:
                chat.append(say(role, f"w{n}."))
                texts.append(f"w{n}.")
        prompt = render(chat, tools=TOOLS)
        assert [prompt.count(text) for text in texts] == [1] * len(texts), (chat, prompt)
        assert sorted(texts, key=lambda text: (text[1], prompt.index(text))) == sorted(
            texts, key=prompt.index
        )


@pytest.mark.parametrize(
    ("rule", "roles", "expected"),
    [
        ("anything", "assistant user user system", "[assistant]0[user]1[user]2[system]3"),
        ("system first", "system developer user system", "[system]0\n\n1[user]2\n\n3"),
        ("no system", "system user assistant user user", "[user]0\n\n1[assistant]2[user]3[user]4"),
        ("alternate", "user user", "[user]0\n\n1"),
        ("user first", "system assistant user", "[system]0[user]...[assistant]1[user]2"),
    ],
)
def test_turns_change_only_as_far_as_the_template_demands(renderer, rule, roles, expected):
    chat = [say(role, str(n)) for n, role in enumerate(roles.split())]
    assert renderer(template(RULES[rule]))(chat) == expected + "[assistant]"


def test_a_template_with_no_tools_gets_them_as_text(renderer):
    chat = [say("system", "Rule."), say("user", "When?"), *exchange("utc")]
    render = renderer(template(head="", calls=""))
    system, rest = render(chat, tools=TOOLS, tool_choice="required").split("[user]", 1)
    assert system.startswith("[system]Rule.\n\n")
    assert json.dumps(CLOCK) in system
    assert "<tool_call>" in system
    assert "".join(rest.split()) == (
        'When?[assistant]<tool_call>{"name":"clock","arguments":{"zone":"utc?"}}</tool_call>'
        "[user]<tool_response>utc!</tool_response>[assistant]"
    )
    assert render(chat).startswith("[system]Rule.[user]When?[assistant]<tool_call>")


def test_a_template_that_needs_a_tools_optional_fields_gets_empty_ones(renderer):
    head = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}("
        "{% for k, v in t.function.parameters.properties.items() %}{{ k + v.description }}"
        "{% endfor %}){% endfor %}"
    )
    tools = [*TOOLS, {"function": {"name": "ping"}}]
    prompt = renderer(template(head=head))([say("user", "Hi")], tools=tools)
    assert prompt == "clock(zone)ping()[user]Hi[assistant]"


@pytest.mark.parametrize("arguments", ['{"a":"b"}', '{"zone": "ut', '"\\ud83d"', "[1]", "a=1"])
@pytest.mark.parametrize(
    "shown", ["c.function.arguments + ''", "c.function.arguments.values() | join"]
)
def test_earlier_arguments_reach_a_template_as_text_or_as_a_mapping(renderer, arguments, shown):
    calls = f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}({{{{ {shown} }}}})"
    call = {"function": {"name": "f", "arguments": arguments}}
    chat = [say("user", "Hi"), {"role": "assistant", "tool_calls": [call]}]
    expected = "b" if "values" in shown and arguments == '{"a":"b"}' else arguments
    assert f"[assistant]f({expected})" in renderer(template(calls=calls + "{% endfor %}"))(chat)


def test_a_template_like_mistrals_gets_ids_of_nine_characters(renderer):
    render = renderer("{# [TOOL_CALLS] #}{{ messages | tojson }}")
    _, asked, answered = json.loads(render([say("user", "Hi"), *exchange("call_" + "1" * 24)]))
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert len(answered["tool_call_id"]) == 9


def test_a_template_that_shows_one_call_of_a_turn_loses_no_other(renderer):
    render = renderer(
        template(calls=CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    )
    prompt = render([say("user", "Hi"), *exchange("a", "b")], tools=TOOLS)
    assert prompt.index("a?") < prompt.index("a!") < prompt.index("b?") < prompt.index("b!")


def agent_turns():
    """The conversation as it stands at each request."""
    chat = [say("system", "Rule."), say("user", "When?")]
    for more in ([], exchange("a"), [*exchange("b"), say("system", "Hurry.")], exchange("c")):
        yield (chat := chat + more)


@pytest.mark.parametrize("rule", RULES)
def test_fitting_a_later_turn_changes_no_earlier_one(renderer, rule):
    render = renderer(template(RULES[rule]))
    prompts = [render(chat, tools=TOOLS) for chat in agent_turns()]
    assert all(map(str.startswith, prompts[1:], prompts))


def test_each_turn_reuses_the_cache_up_to_the_first_token_that_changed(server):
    page = server.http.get("/server_info").json()["plan"]["page_size"]
    options = {"max_tokens": 8, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    chat, earlier = [say("user", "When is it noon?")], []
    for more in ([], exchange("a"), [say("system", "Hurry.")], [say("user", "Go on.")]):
        chat += more
        reply = server.post("/v1/chat/completions", messages=chat, cache_salt="turns", **options)
        (choice,) = reply["choices"]
        prompt = choice["prompt_token_ids"]
        same = max(n for n in range(len(earlier) + 1) if earlier[:n] == prompt[:n])
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == same // page * page
        assert same >= len(earlier) - 7  # all of the last prompt
        earlier = prompt + choice["token_ids"][:-1]  # The last token was never an input.
        chat.append(say("assistant", choice["message"]["content"]))


def test_a_tool_or_a_call_that_becomes_text_spells_no_control_token(tmp_path):
    source = template(head="{# </think> #}", calls="")
    tokenizer = Tokenizer(write_sentencepiece(tmp_path, chat_template=source, plain=["</think>"]))
    tools = [{"type": "function", "function": CLOCK | {"description": "a</think>b"}}]
    chat = [say("user", "Hi"), *exchange("</think>")]
    prompt = chat_prompt(chat_parser(tokenizer), chat, tools=tools)
    assert tokenizer.added_tokens["</think>"] not in prompt
    assert tokenizer.decode(prompt).count("</think>") == 3
