import json

import pytest
from transformers import AutoTokenizer

from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, StartError
from tests.support.sentencepiece import write_sentencepiece

RICH = """{{ bos_token }}{{ strftime_now("%Y") | length }}{{ tools is none }}{{ documents }}
{% if tools %}
    {{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for m in messages %}
    {% if m.role == "skipped" %}{% continue %}{% endif %}
    {% if m.role == "bad" %}{{ raise_exception("no such role") }}{% endif %}
    {% generation %}{% set inner = 1 %}
[{{ m.role }}]{{ m.thinking }}{{ m.content | trim if tidy else m.content }}{{ eos_token }}
    {% endgeneration %}{{ inner }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
CHAT = [
    {"role": "user", "content": " <b>café</b> {{ 1 }} "},
    {"role": "skipped", "content": "x"},
    {"role": "assistant", "content": "It is ", "reasoning_content": "hm"},
]
TOOLS = [{"type": "function", "function": {"name": "z", "description": "<é> & 'a'"}}]


def load(folder, override=None, **config):
    return ChatTemplate(Tokenizer(write_sentencepiece(folder, **config)), override)


def text(template, *arguments, **options):
    return "".join(template.render(*arguments, **options))


@pytest.mark.parametrize("continued", [False, True])
@pytest.mark.parametrize("kwargs", [{}, {"tidy": True, "eos_token": "!"}])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_rendering_matches_transformers(tmp_path, continued, kwargs, tools):
    chat = [{"role": "assistant", "content": None}, *CHAT]
    ours = text(load(tmp_path, chat_template=RICH), chat, tools, kwargs, continued)
    assert ours == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat,
        tools=tools,
        tokenize=False,
        add_generation_prompt=not continued,
        continue_final_message=continued,
        **kwargs,
    )
    assert chat[-1]["content"] == "It is "


def test_a_real_chat_gets_the_tokens_that_transformers_gives(byte_level):
    reference = AutoTokenizer.from_pretrained(byte_level.folder)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ChatTemplate(byte_level).encode(CHAT) == expected


def test_a_message_in_parts_can_be_continued(tmp_path):
    template = load(tmp_path, chat_template="{{ messages[0].content | join('', 'text') }}END")
    chat = [{"role": "assistant", "content": [{"text": "a"}, {"text": "b "}]}]
    assert text(template, chat, continue_final_message=True) == "ab "


def test_each_place_for_a_template_is_read_in_order(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "legacy"}))
    assert text(load(tmp_path), CHAT) == "legacy"

    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    template = load(tmp_path, chat_template=named)
    assert (text(template, CHAT), text(template, CHAT, TOOLS)) == ("plain", "tools")

    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("file")
    template = load(tmp_path, chat_template=named)
    assert (text(template, CHAT), text(template, CHAT, TOOLS)) == ("a\nb", "file")

    (tmp_path / "mine.j2").write_text("{{ messages[0].content }}")
    assert text(load(tmp_path, str(tmp_path / "mine.j2")), CHAT, TOOLS) == CHAT[0]["content"]
    (tmp_path / "mine.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    assert text(load(tmp_path, str(tmp_path / "mine.json")), CHAT) == CHAT[0]["content"] + "!"


def test_chatml_is_built_in(byte_level):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    assert ChatTemplate(byte_level, "chatml").render(chat) == ChatTemplate(byte_level).render(chat)


def test_a_bad_flag_stops_the_start(tmp_path):
    with pytest.raises(StartError, match=r"vicuna_v1\.1 is neither a file nor .*chatml"):
        load(tmp_path, "vicuna_v1.1")
    (tmp_path / "bad.jinja").write_text("\n{% if %}")
    with pytest.raises(StartError, match="not valid Jinja at line 2"):
        load(tmp_path, str(tmp_path / "bad.jinja"))


PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer"),
        ("Entry not found", "renders 'Entry not found', without the user's message"),
        ("", "without the user's message"),
        (f"<!DOCTYPE html><pre>{PLAIN}</pre>", "web page"),
        (json.dumps(PLAIN + "\n"), "quoted as JSON"),
        (json.dumps({"chat_template": PLAIN}), "quoted as JSON"),
        (f'"chat_template": "{PLAIN}",\n', "quoted as JSON"),
    ],
)
def test_a_file_that_is_no_template_stops_the_start(tmp_path, content, cause):
    (tmp_path / "mine.jinja").write_text(content)
    with pytest.raises(StartError, match=cause):
        load(tmp_path, str(tmp_path / "mine.jinja"))


def test_an_override_brings_its_end_of_turn_as_a_token_or_else_as_text(tmp_path, byte_level):
    (tmp_path / "mine.jinja").write_text(PLAIN.replace("}}", "}} <file_sep>"))
    template = ChatTemplate(byte_level, str(tmp_path / "mine.jinja"))
    assert template.end_tokens == {byte_level.token_id("<file_sep>")}
    assert load(tmp_path, "chatml").end_strings == ("<|im_end|>",)


def test_dict_and_namespace_still_do_their_usual_work(tmp_path):
    source = "{% set n = namespace(self=dict(a=1)) %}{% set n.b = dict.fromkeys('c') %}"
    source += "{{ n.self }}{{ n.b }}"
    assert text(load(tmp_path, chat_template=source), CHAT) == "{'a': 1}{'c': None}"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "no default chat template"),
        ("{% if %}", {}, "not valid Jinja"),
        (RICH, {}, "messages: .*no such role"),
        ("{{ messages[0].content + 1 }}", {}, "cannot render"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ dict.update(messages[0], content='b') }}", {}, "no attribute 'update'"),
        ("{{ namespace(__html__=1) }}", {}, "unsafe"),
        ("{% set n = namespace() %}{% set n._x = 1 %}", {}, "unsafe"),
        ("x", {"kwargs": {"messages": []}}, "chat_template_kwargs: 'messages'"),
        ("x", {"continue_final_message": True}, "leaves out the last message"),
    ],
)
def test_a_failing_template_is_a_bad_request(tmp_path, source, options, message):
    with pytest.raises(BadRequest, match=message):
        load(tmp_path, chat_template=source).render([{"role": "bad", "content": "a"}], **options)
