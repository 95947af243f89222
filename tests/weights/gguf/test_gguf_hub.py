"""Choosing and fetching GGUF files, with the real client against a small hub on loopback."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from ferrule.cli.main import main
from ferrule.config.settings import Settings
from ferrule.engine.model_files import ModelFiles
from ferrule.utils.errors import StartError
from ferrule.weights.gguf import header
from ferrule.weights.gguf.names import choose_gguf
from tests.support.gguf_files import Type
from tests.support.hub import running_hub

LISTING = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_0.GGUF", "m-Q4_0_4_4.gguf"),
    *("BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "m-f16.gguf"),
    *("mmproj-F16.gguf", "m-mmproj-Q8_0.gguf", "imatrix.gguf", "m-imatrix-IQ4_XS.gguf"),
    *("small-Q6_K.gguf", "large-Q6_K.gguf", "../m-Q2_K.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", LISTING[:1]),
        ("UD-Q4_K_M", LISTING[1:2]),
        ("Q4_K_XL", LISTING[2:3]),
        ("Q4_0", LISTING[3:4]),
        ("BF16", LISTING[5:7]),
        ("F16", ["m-f16.gguf"]),
        ("IQ4_XS", ["m-imatrix-IQ4_XS.gguf"]),
        ("small-Q6_K.gguf", ["small-Q6_K.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tag, files):
    assert choose_gguf(LISTING, tag, "us/m") == files


@pytest.mark.parametrize("tag", [None, "Q4_K", "Q8_0", "Q2_K", "Q6_K"])
def test_otherwise_the_choices_are_listed_and_each_works(tag):
    with pytest.raises(StartError) as refusal:
        choose_gguf(LISTING, tag, "us/m")
    choices = str(refusal.value).partition("one of ")[2].removesuffix(".").split(", ")
    chosen = {choose_gguf(LISTING, choice, "us/m")[0] for choice in choices}
    assert len(chosen) == len(choices) == (2 if tag == "Q6_K" else 10)


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "FIRST_READ_BYTES", 1000)  # A header then takes several ranges.
    odd = {"output.weight": (np.ones(4, "i1"), Type.I8)}
    write("m/m-Q8_0.gguf", "Q8_0")
    write("m/m-BF16.gguf", split_max_tensors=12)
    write("m/m-Q4_0.gguf", "Q4_0", metadata={"general.architecture": "rwkv7"})
    write("m/m-Q5_0.gguf", "Q5_0", edit=lambda tensors: tensors.update(odd))
    write("m/m-Q5_1.gguf", "Q5_1", metadata={"tokenizer.ggml.pre": "falcon"})
    files = {path.name: path.read_bytes() for path in (tmp_path / "m").iterdir()}
    files = {f"BF16/{name}" if "BF16" in name else name: data for name, data in files.items()}
    with running_hub() as hub:
        hub.push("us/m", files | {"mmproj-Q8_0.gguf": "tower", "config.json": "{}"})
        hub.push("us/one", {"m-Q8_0.gguf": files["m-Q8_0.gguf"], "config.json": "{}"})
        hub.push("us/part", {name: data for name, data in files.items() if "00002-of" not in name})
        hub.push("us/cut", {"m.gguf": files["m-Q8_0.gguf"][:2000]})
        yield hub


@pytest.fixture
def start(tmp_path):
    return lambda name: ModelFiles(Settings(model_path=name, download_dir=str(tmp_path / "cache")))


def test_only_the_chosen_files_are_fetched_and_the_next_start_needs_no_hub(hub, start):
    names = ["us/m:q8_0", "us/m:BF16", "us/one"]
    paths = [start(name).folder for name in names]
    splits = [f"us/m/BF16/m-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert sorted(hub.downloads) == [*splits, "us/m/m-Q8_0.gguf", "us/one/m-Q8_0.gguf"]
    requests = hub.requests
    assert [start(name).folder for name in names] == paths
    assert hub.requests == requests
    assert all(path.stat().st_size > 50_000 for path in paths)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("us/m", "several GGUF models.*us/m:TAG.*BF16, Q4_0, Q5_0, Q5_1, Q8_0"),
        ("us/m:Q6_K", "no GGUF model for 'Q6_K'.*Q8_0"),
        ("us/m:Q4_0", "architecture 'rwkv7'"),
        ("us/m:Q5_0", "as I8"),
        ("us/m:Q5_1", "pre-tokenizer 'falcon'"),
        ("us/part:BF16", "lacks the split"),
        ("us/cut", "ends within its header"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, start, name, cause):
    with pytest.raises(StartError, match=cause):
        start(name)
    assert hub.downloads == []
    assert sum(hub.ranges) <= 16_000


def test_a_plan_reads_only_the_header_and_leaves_it_for_no_weights(hub, start, tmp_path, capsys):
    def plan(name):
        assert main(["plan", name, "--download-dir", str(tmp_path / "cache"), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["parameters"], report["memory_bytes"]["weights"]

    assert plan("us/m:Q8_0") == plan(str(tmp_path / "m" / "m-Q8_0.gguf"))
    assert hub.downloads == []
    assert start("us/m:Q8_0").folder.read_bytes() == (tmp_path / "m" / "m-Q8_0.gguf").read_bytes()


def test_a_mirror_may_ignore_ranges(hub, start):
    hub.ignores_ranges = True
    assert start("us/m:Q8_0").tokenizer.size == 301


def test_offline_a_file_that_another_program_fetched_is_served(hub, start, tmp_path):
    path = hf_hub_download("us/m", "m-Q8_0.gguf", cache_dir=tmp_path / "cache")
    hub.unplug()
    assert str(start("us/m:Q8_0").folder) == path
    with pytest.raises(StartError, match="lacks one GGUF model for BF16 in the cache"):
        start("us/m:BF16")
