"""--config files, as people save them."""

import pytest

from ferrule.cli.config import MAX_BYTES
from ferrule.core.settings import Settings

TEXT = """\
# A comment
model: modèle
context_length: 4Ki

api-key: 0123
revision: no
disable-radix-cache: true
log-requests: false
enable-lora: false
tokenizer-path:
tp-size: 1
allowed-origins: [http://a, http://b]
default-chat-template-kwargs:
  enable_thinking: false
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "server.yaml"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(run, file, encoding, newline):
    file.write_text(TEXT, encoding, newline=newline)

    assert run(f"serve --config={file}").settings == Settings(
        model_path="modèle",
        context_length=4096,
        api_key="0123",
        revision="no",
        disable_radix_cache=True,
        allowed_origins=("http://a", "http://b"),
        default_chat_template_kwargs='{"enable_thinking": false}',
    )


def test_no_break_spaces_from_a_web_page_separate_like_spaces(run, file):
    file.write_text("model:\xa0a\xa0b\nallowed-origins:\n\xa0\xa0-\xa0c", "utf-8")

    result = run(f"serve --config {file}")

    assert result.settings == Settings(model_path="a\xa0b", allowed_origins=("c",))


def test_the_command_line_wins_and_then_the_later_file(run, file):
    later = file.with_name("later.yaml")
    file.write_text("model: a\nport: 1\nhost: a\nrevision: a\ntensor-parallel-size: 8")
    later.write_text("port: 2\nhost: b")

    result = run(f"serve --port 3 --tp 1 --config {file} --config {later} m")

    assert result.settings == Settings(model_path="m", port=3, host="b", revision="a")


def test_a_file_of_comments_sets_nothing(run, file):
    file.write_text("# port: 1\n")

    assert run(f"serve m --config {file}").settings == Settings(model_path="m")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("host: a\nprot: 1", "line 2: There is no flag '--prot'; did you mean --port?"),
        ("model: a\nmodel_path: b", "line 2: --model-path is given twice."),
        ("\n\nport: [1, 2]", "line 3: --port takes an integer"),
        ("- port", "must hold lines such as"),
        ("api-key:hunter2", "must hold lines such as"),
        ("port: 1\napi-key: 'hunter2", "not valid YAML at line 2"),
        ("api-key: *hunter2", "not valid YAML at line 1"),
        ("api-key: !hunter2", "--api-key takes text"),
        ("api-key: [hunter2]", "--api-key takes text"),
        ("json-model-override-args: {a: !!python/name:os.getcwd ''}", "not valid YAML at line 1"),
        ("allowed-origins:\n\t- a", r"line 2: found character '\t'"),
        ("port: \x01", "not valid YAML"),
        pytest.param("port: " + "[" * 600, "not valid YAML", id="deep"),
        pytest.param("#" * (MAX_BYTES + 1), "too large", id="large"),
    ],
)
def test_a_bad_file_is_named_and_shows_no_key(refusal, file, text, words):
    file.write_text(text)

    line = refusal(f"serve m --config {file}")

    assert str(file) in line
    assert words in line
    assert "hunter2" not in line


def test_a_missing_file_is_named(refusal, file):
    assert f"Cannot read {file}" in refusal(f"serve m --config {file}")


MODELS = """context-length: 100
models:
  small:
    model-path: a
    context-length: 200
    quantization: fp8
  b:
"""


@pytest.mark.parametrize("text", [MODELS, "\ufeff" + MODELS.replace("\n", "\r\n\r\n")])
def test_each_model_has_its_own_flags_and_all_share_a_pool(run, tmp_path, text):
    (file := tmp_path / "models.yaml").write_bytes(text.encode())

    small, b = run(f"serve --config {file} --quantization int8").models

    assert (small.served_model_name, small.model_path, small.context_length) == ("small", "a", 200)
    assert (b.served_model_name, b.model_path, b.context_length) == ("b", "b", 100)
    assert (small.quantization, small.memory_pool) == ("int8", b.memory_pool or "a pool")
    assert [m.model_path for m in run(f"serve c small --config {file}").models] == ["c", "a"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("models: [a, b]", "line 1: expected lines like `NAME:`"),
        ("models:\n  a:\n  b:\n  a:", "line 4: The model 'a' is given twice."),
        ("models:\n  a: fp8", "line 2: expected lines like `quantization: fp8`"),
        ("models:\n  a:\n    port: 1", "line 3: --port is the whole server's"),
    ],
)
def test_a_bad_section_is_named_by_its_line(refusal, tmp_path, text, complaint):
    (file := tmp_path / "models.yaml").write_text(text)

    assert complaint in refusal(f"serve --config {file}")
