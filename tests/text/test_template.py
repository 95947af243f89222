import json

import pytest
from transformers import AutoTokenizer

from ferrule.core.errors import BadRequest, StartError
from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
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


@pytest.mark.parametrize("continued", [False, True])
@pytest.mark.parametrize("kwargs", [{}, {"tidy": True, "eos_token": "!"}])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_rendering_matches_transformers(tmp_path, continued, kwargs, tools):
    chat = [{"role": "assistant", "content": None}, *CHAT]
    ours = load(tmp_path, chat_template=RICH).render(chat, tools, kwargs, continued)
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
    text = ChatTemplate(byte_level).render(CHAT)
    reference = AutoTokenizer.from_pretrained(byte_level.folder)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert byte_level.encode(text, add_special_tokens=False) == expected


def test_a_message_in_parts_can_be_continued(tmp_path):
    template = load(tmp_path, chat_template="{{ messages[0].content | join('', 'text') }}END")
    chat = [{"role": "assistant", "content": [{"text": "a"}, {"text": "b "}]}]
    assert template.render(chat, continue_final_message=True) == "ab "


def test_each_place_for_a_template_is_read_in_order(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "legacy"}))
    assert load(tmp_path).render(CHAT) == "legacy"

    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    template = load(tmp_path, chat_template=named)
    assert (template.render(CHAT), template.render(CHAT, TOOLS)) == ("plain", "tools")

    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("file")
    template = load(tmp_path, chat_template=named)
    assert (template.render(CHAT), template.render(CHAT, TOOLS)) == ("a\nb", "file")

    (tmp_path / "mine.j2").write_text("mine")
    assert load(tmp_path, str(tmp_path / "mine.j2")).render(CHAT, TOOLS) == "mine"
    assert load(tmp_path, str(tmp_path / "chat_template.json")).render(CHAT) == "legacy"


def test_chatml_is_built_in(byte_level):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    assert ChatTemplate(byte_level, "chatml").render(chat) == ChatTemplate(byte_level).render(chat)


def test_a_bad_flag_stops_the_start(tmp_path):
    with pytest.raises(StartError, match=r"vicuna_v1\.1 is neither a file nor .*chatml"):
        load(tmp_path, "vicuna_v1.1")
    (tmp_path / "bad.jinja").write_text("\n{% if %}")
    with pytest.raises(StartError, match="not valid Jinja at line 2"):
        load(tmp_path, str(tmp_path / "bad.jinja"))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "no default chat template"),
        ("{% if %}", {}, "not valid Jinja"),
        (RICH, {}, "messages: .*no such role"),
        ("{{ messages[0].content + 1 }}", {}, "cannot render"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("x", {"kwargs": {"messages": []}}, "chat_template_kwargs: 'messages'"),
        ("x", {"continue_final_message": True}, "leaves out the last message"),
    ],
)
def test_a_failing_template_is_a_bad_request(tmp_path, source, options, message):
    with pytest.raises(BadRequest, match=message):
        load(tmp_path, chat_template=source).render([{"role": "bad", "content": "a"}], **options)
