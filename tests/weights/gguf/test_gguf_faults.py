"""A GGUF file that cannot be served gets one line that says why."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from ferrule.config.settings import Settings
from ferrule.engine.model_files import TextFiles
from ferrule.runner.files import ModelPrograms
from ferrule.utils.errors import StartError
from ferrule.weights.gguf.model import open_gguf
from ferrule.weights.hub import find_model
from tests.support.families import write_family
from tests.support.gguf_files import Type, write_gguf
from tests.weights.fuzz import damaged_bytes, fuzz
from tests.weights.rig import all_parts

START = b"GGUF" + struct.pack("<I", 3)
ONE_KEY = START + struct.pack("<QQQ", 0, 1, 1) + b"k"


def load(path, **flags):
    settings, found = Settings(model_path=str(path), **flags), find_model(str(path))
    files = ModelPrograms(settings, found, True)
    TextFiles(settings, found, tokenizes=True)
    assert all_parts(files.target, files.checkpoints[0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (b"PK\3\4", "not a GGUF file: it begins with b'PK"),
        (b"GGUF\1\0\0\0", "version 1"),
        (START, "ends within its header"),
        (START + struct.pack("<QQ", 2**40, 0), "1,099,511,627,776, which is over"),
        (START + struct.pack("<QQ", 0, 60_000), "ends within its header"),
        (START + struct.pack("<QQQ", 0, 1, 2**63), "which is over"),
        (ONE_KEY + struct.pack("<IIQ", 9, 8, 2**50), "which is over"),
        (ONE_KEY + struct.pack("<IIQ", 9, 12, 2**21), "ends within its header"),
        (ONE_KEY + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "would be over 64 MiB"),
        (ONE_KEY + struct.pack("<IIQ", 9, 9, 1), "no value has type 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_or_a_false_count_takes_little_memory(tmp_path, data, cause):
    (path := tmp_path / "model.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(StartError, match=cause):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"metadata": {"general.architecture": "clip"}}, "architecture 'clip'"),
        ({"metadata": {"general.type": "adapter"}}, "general.type is 'adapter'"),
        ({"metadata": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv is 8.0"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count is 8"),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count is missing"),
        ({"metadata": {"llama.block_count": 3}}, "layers.2.* is missing"),
        ({"metadata": {"llama.feed_forward_length": 96}}, "model.gguf's metadata calls for"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "no tokenizer.*--tokenizer-path"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "of the kind 'bert'"),
        ({"metadata": {"tokenizer.ggml.merges": ["zz qq"]}}, "'zz qq' makes no token"),
        ({"edit": lambda t: t.update({"blk.0.x.weight": (np.ones(4, "f4"), Type.F32)})}, "blk.0.x"),
        ({"edit": lambda t: t.update({"output.weight": (np.ones(4, "i1"), Type.I8)})}, "as I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(write, how, cause):
    with pytest.raises(StartError, match=cause):
        load(write(**how))


def test_an_unknown_key_can_be_overridden(write):
    path = write(metadata={"llama.attention.clamp_kqv": 8.0})
    load(path, json_model_override_args='{"llama.attention.clamp_kqv": null}')


def test_a_file_that_is_cut_anywhere_is_refused(write):
    path = write()
    whole = path.read_bytes()
    for size in [*range(4, 8000, 397), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(StartError, match="cut off"):
            load(path)


def test_splits_must_be_all_there_and_in_their_places(write, tmp_path):
    write(split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert find_model(str(third)) == first
    second.rename(tmp_path / "away")
    with pytest.raises(StartError, match=f"{second} is missing"):
        load(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(StartError, match=r"split\.no 2"):
        load(first)
    with pytest.raises(StartError, match="Keep all splits"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_is_known_by_its_start_or_by_its_name(write, tmp_path):
    load(write().rename(tmp_path / "sha256-0123"))
    with pytest.raises(StartError, match="There is no file"):
        load(tmp_path / "model.gguf")


def test_a_damaged_file_is_read_or_refused_in_one_line(write, source, tmp_path):
    experts = write_family(tmp_path / "moe", "mixtral", num_hidden_layers=1, num_local_experts=3)
    paths = [write(f"{kind}.gguf", kind) for kind in ("Q8_0", "IQ4_NL", "MXFP4")]
    paths.append(write_gguf(tmp_path / "moe.gguf", experts))
    files = [
        (path.read_bytes(), next(iter(open_gguf(path).tensors.values())).begin) for path in paths
    ]

    def case(rng):
        data, end = files[index := rng.randrange(len(files))]
        # The config comes first and the list of tensors last, with the vocabulary between.
        low, high = rng.choice([(0, 800), (0, end), (end - 600, end), (end, len(data))])
        path = tmp_path / "damaged.gguf"
        path.write_bytes(data[:low] + damaged_bytes(rng, data[low:high]) + data[high:])
        load(path, skip_tokenizer_init=index == 3)

    fuzz(case, 200)
