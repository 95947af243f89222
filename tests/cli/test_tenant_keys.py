"""The tenants' keys, from a flag, a config file or the environment."""

import pytest

from ferrule.config.tenants import keys_by_tenant

BOTH = {"red": "0123", "blue": "b64=="}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    "flags", ["red=0123 blue=b64==", "red=0123,blue=b64==", "red=0123 --tenant-keys blue=b64=="]
)
def test_a_flag_names_the_tenants(run, flags):
    assert keys_by_tenant(run(f"serve m --tenant-keys {flags}").settings) == BOTH


@pytest.mark.parametrize(
    "value",
    ["\r\n  red: 0123\r\n  blue: b64==", "[red=0123, blue=b64==]", "\n- red: 0123\n- blue: b64=="],
)
def test_a_config_file_names_the_tenants(run, file, value):
    file.write_text(f"tenant-keys: {value}")

    assert keys_by_tenant(run(f"serve m --config {file}").settings) == BOTH


def test_the_environment_names_the_tenants_unless_a_flag_does(run, refusal, monkeypatch):
    monkeypatch.setenv("FERRULE_TENANT_KEYS", "red=0123\nblue=b64==\n")
    assert keys_by_tenant(run("serve m").settings) == BOTH
    assert keys_by_tenant(run("serve m --tenant-keys a=k").settings) == {"a": "k"}
    monkeypatch.setenv("FERRULE_TENANT_KEYS", "")
    assert "FERRULE_TENANT_KEYS takes a key, but is empty" in refusal("serve m")


def test_the_api_key_is_a_tenant_only_beside_others(run):
    assert keys_by_tenant(run("serve m --api-key k").settings) == {}
    settings = run("serve m --api-key k --tenant-keys a=j").settings
    assert keys_by_tenant(settings) == {"default": "k", "a": "j"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("a=k s3cret", "Entry 2 of --tenant-keys is not NAME=KEY"),
        ("s3cret==", "not NAME=KEY"),
        ("s3cret=", "is empty"),
        ("a/b=s3cret", "not NAME=KEY"),
        ("a=${s3cret}", "nothing has expanded"),
        ("a=s3cret a=s3cret2", "the name of an earlier one"),
        ("a=s3cret b=s3cret", "tenant 'b' has the same key as the tenant 'a'"),
        ("a=s3cret --api-key s3cret", "same key as the tenant 'default'"),
        ("a=s3cret --admin-api-key s3cret", "same key as --admin-api-key"),
        ("a=k --api-key s3cret --dist-key s3cret", "same key as --dist-key"),
        ("default=s3cret --api-key k", "remove one"),
        ("a=s3cret --disaggregation-mode prefill", "--disaggregation-key"),
        ("a=s3cret --api-key k --tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:1", "--dist-key"),
    ],
)
def test_bad_keys_stop_the_start_and_are_not_shown(refusal, flags, words):
    line = refusal(f"serve m --tenant-keys {flags}")

    assert words in line
    assert "s3cret" not in line


@pytest.mark.parametrize(
    "value",
    ["#s3cret", "&s3cret", "!ENV s3cret", "${s3cret}", "{{ s3cret }}", "' s3cret'", "", "[s3cret]",
     "s3cret\n  b: s3cret2"],
)  # fmt: skip
def test_a_key_that_yaml_misreads_stops_the_start(refusal, file, value):
    file.write_text(f"tenant-keys:\n  a: k\n  b: {value}")

    line = refusal(f"serve m --config {file}")

    assert "tenant-keys" in line
    assert "s3cret" not in line
