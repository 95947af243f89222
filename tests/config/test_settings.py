"""Options become settings, or a sentence that says why not."""

from collections import Counter
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.pretty import pretty_repr

from ferrule.config.options import settings_from
from ferrule.config.settings import FLAGS, Settings, public_settings
from ferrule.config.sglang_flags import SGLANG_FLAGS
from ferrule.utils.errors import StartError


def parsed(name, value):
    return getattr(settings_from({"model_path": "m", name: value}), name)


def test_no_spelling_has_two_meanings():
    ours = [flag for flag in FLAGS.values() if flag.fate == "used"]
    counts = Counter(name for flag in (*ours, *SGLANG_FLAGS) for name in flag.names)

    assert [flag.name for flag in ours] == list(Settings.__struct_fields__)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_default_is_within_its_own_bounds():
    defaults = Settings(model_path="m")

    assert settings_from(msgspec.structs.asdict(defaults)) == defaults


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("max_total_tokens", "1.001k", 1001),
        ("max_total_tokens", "2M", 2_000_000),
        ("max_total_tokens", "1Gi", 2**30),
        ("max_total_tokens", 1e6, 1_000_000),
        ("random_seed", 0, 0),
        ("random_seed", str(2**63 - 1), 2**63 - 1),
        ("chunked_prefill_size", 0, -1),
        ("watchdog_timeout", 5, 5.0),
        ("log_requests", "Off", False),
        ("log_level", "WARN", "warning"),
        ("context_length", None, None),
        ("tokenizer_path", Path("a/b"), "a/b"),
        ("download_dir", "~/x", str(Path.home() / "x")),
        ("allowed_origins", "http://a", ("http://a",)),
        ("json_model_override_args", {"a": None}, '{"a": null}'),
    ],
)
def test_a_value_is_read_as_meant(name, value, expected):
    result = parsed(name, value)

    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_total_tokens", "8K"),
        ("max_total_tokens", "1.5"),
        ("max_total_tokens", 0),
        ("max_total_tokens", True),
        ("max_total_tokens", "1T"),
        ("chunked_prefill_size", -2),
        ("mem_fraction_static", "nan"),
        ("mem_fraction_static", 85),
        ("watchdog_timeout", "inf"),
        ("log_requests", "maybe"),
        ("load_format", "npcache"),
        ("api_key", ""),  # an unset shell variable must not open the server
        ("host", "\udcff"),
        ("tokenizer_path", "a\0"),
        ("json_model_override_args", "[]"),
        ("json_model_override_args", "{'a': 1}"),
        pytest.param("json_model_override_args", "[" * 100_000, id="deep"),
        pytest.param("port", "9" * 5000, id="huge"),
    ],
)
def test_a_bad_value_names_its_flag_and_what_is_allowed(name, value):
    with pytest.raises(StartError, match=f"^--{name.replace('_', '-')} takes .{{1,150}}$"):
        parsed(name, value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "n"}, "--model-path is given twice"),
        ({"ssl_keyfile": "k"}, "needs --ssl-certfile"),
        ({"pp_size": 2}, "needs pipeline parallelism"),
        ({"grpc_mode": True}, "needs gRPC"),
        ({"lora_paths": ["a=b", "a=c"]}, "two adapters named 'a'"),
        ({"lora_paths": ['{"lora_path": "b"}']}, "lora_name"),
        ({"lora_paths": ["a", "b"], "max_loaded_loras": 1}, "--max-host-loras is 1"),
        ({"max_totl_tokens": 1}, "did you mean --max-total-tokens"),
    ],
)
def test_keywords_are_refused_as_flags_are(options, words):
    with pytest.raises(StartError, match=words):
        settings_from({"model_path": "m", **options})


def test_only_what_asks_for_something_is_noted():
    notes = []
    neutral = {"tp_size": 1, "quantization": None, "enable_lora": False, "enable_metrics": False}

    result = settings_from({"model": "m", "schedule_policy": "lof", **neutral}, notes.append)

    assert result == Settings(model_path="m")
    assert [note for note in notes if note.startswith("Ignoring --")] == [
        "Ignoring --schedule-policy lof: using lpm."
    ]


def test_a_variable_is_read_under_its_older_name_unless_the_newer_is_set(monkeypatch):
    monkeypatch.setenv("SGL_DISAGGREGATION_WAITING_TIMEOUT", "7")
    assert parsed("disaggregation_timeout", None) == 7

    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "9")
    assert parsed("disaggregation_timeout", None) == 9


def test_keys_are_never_shown():
    secret = settings_from({"model": "m", "api_key": "hunter2", "admin_api_key": "hunter2"})
    secret = msgspec.structs.replace(secret, tenant_keys=("a=hunter2",))

    assert secret.api_key == secret.admin_api_key == "hunter2"
    for shown in (repr(secret), str(secret), pretty_repr(secret), str(public_settings(secret))):
        assert "30000" in shown
        assert "hunter2" not in shown


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.sampled_from(Settings.__struct_fields__),
    SCALARS | st.lists(SCALARS) | st.dictionaries(st.text(), SCALARS),
)
def test_any_value_is_refused_in_a_line_or_has_its_declared_type(name, value):
    try:
        result = settings_from({"model_path": "m", name: value})
    except StartError as error:
        refusal = str(error)
    else:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=Settings) == result
        return
    assert len(refusal.splitlines()) == 1
