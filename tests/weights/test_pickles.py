"""PyTorch's files load without torch, and nothing but tensors and containers comes out of them."""

import json
import random
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ferrule.utils.errors import StartError
from ferrule.weights.floats import to_float32
from ferrule.weights.pickles import load_pickle
from ferrule.weights.tensors import list_tensors
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver


def views():
    base = torch.arange(60.0).reshape(3, 4, 5)
    return {
        "whole": base,
        "shared": base[1],
        "strided": base.permute(2, 0, 1)[1::2, :, 1:],
        "scalar": base[2, 3, 4],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(base[0].bfloat16().T),
        **{
            str(t): base.to(t)[1:]
            for t in (torch.half, torch.int8, torch.float8_e4m3fn, torch.long)
        },
    }


def rewrite(path, change, **options):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in entries.items():
            archive.writestr(name, change(name, data))


def refusal(path):
    with pytest.raises(StartError) as caught:
        load_pickle(path)
    return str(caught.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.mark.parametrize("protocol", [2, 4])
def test_strided_and_shared_tensors_keep_their_values(path, protocol):
    torch.save(views(), path, pickle_protocol=protocol)
    loaded = load_pickle(path)

    for name, tensor in views().items():
        expected = tensor.detach().float().numpy()
        np.testing.assert_array_equal(to_float32(loaded[name]), expected, strict=True)


def test_plain_containers_load(path):
    plain = {"ids": list(range(3000)), 7: (1.5, None, True, "é", -(2**40)), "nested": [{}, (), [1]]}
    torch.save(plain, path)

    assert load_pickle(path) == plain


def test_a_state_dict_lists_its_tensors(path):
    torch.save(torch.nn.Linear(3, 2).state_dict(), path)
    torch.save({"epoch": 3}, path.with_name("training_args.bin"))

    assert {k: v.shape for k, v in list_tensors(path.parent).items()} == {
        "weight": (2, 3),
        "bias": (2,),
    }


def test_a_training_checkpoint_is_not_taken_for_a_state_dict(path):
    torch.save({"model": views()}, path)

    with pytest.raises(StartError, match="'model' is not a tensor"):
        list_tensors(path.parent)


@pytest.mark.parametrize(
    "files", [["pytorch_model.bin"], ["a.bin", "b.bin"], ["model.pt"]], ids=str
)
def test_a_model_gives_the_bits_of_its_safetensors(tmp_path, files):
    folder = write_llama(tmp_path)
    with Driver(folder) as driver:
        expected, _ = driver.score([1, 2, 3, 4])
    tensors = {
        k: v.t().contiguous().t() for k, v in load_file(folder / "model.safetensors").items()
    }
    homes = {name: files[index % len(files)] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({k: v for k, v in tensors.items() if homes[k] == file}, folder / file)
    if len(files) > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_text("not read")

    with Driver(folder, load_format="pt") as driver:
        assert np.array_equal(driver.score([1, 2, 3, 4])[0], expected)


def test_a_call_in_the_file_is_refused_and_not_made(path):
    made = path.with_name("made")

    class Touches:
        def __reduce__(self):
            return open, (str(made), "w")

    torch.save({"weight": Touches()}, path)

    assert "io.open'; only plain containers" in refusal(path)
    assert not made.exists()


def test_other_files_are_refused_for_what_they_are(path):
    assert "Cannot read" in refusal(path)
    torch.save(views(), path, _use_new_zipfile_serialization=False)
    assert "before 1.6" in refusal(path)
    torch.save(views(), path)
    rewrite(path, lambda _, data: data, compression=zipfile.ZIP_DEFLATED)
    assert "was compressed" in refusal(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "cut off or damaged" in refusal(path)


def test_a_tensor_cannot_reach_past_its_storage(path):
    torch.save(torch.arange(12.0)[2::3], path)
    rewrite(path, lambda name, data: data[:-1] if "/data/" in name else data)

    assert "larger than its storage" in refusal(path)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_loads_or_is_refused(path, seed):
    rng, loaded = random.Random(seed), 0
    torch.save(views(), path, pickle_protocol=2 + seed)
    clean = path.read_bytes()
    for _ in range(500):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([1000, len(data)]))  # the pickle comes first
            data[at] = rng.choice([rng.randrange(256), 0, 255, data[at - 1]])
        path.write_bytes(data if rng.random() < 0.95 else data[: rng.randrange(len(data))])
        with suppress(StartError):
            for stored in list_tensors(path.parent).values():
                assert stored.read().copy().shape == stored.shape
            loaded += 1

    assert 0 < loaded < 500
