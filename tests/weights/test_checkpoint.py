"""A checkpoint that does not match its config is refused, by name."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule.models import build_program
from ferrule.utils.errors import StartError
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path)


def refusal(folder, **options):
    with pytest.raises(StartError) as caught:
        Driver(folder, **options)
    return str(caught.value)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder / "part-1.safetensors"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({UP: np.zeros((160, 63), np.float32)}, f"{UP} has the shape [160, 63]"),
        ({UP: np.zeros((160, 64), np.int8)}, f"{UP} holds int8"),
        ({"model.layers.2.mlp.up_proj.weight": np.zeros(1)}, "layers.2.mlp.up_proj.weight is left"),
        ({"model.layers.1.mlp.k_scale": np.ones(1)}, "layers.1.mlp.k_scale is left"),
    ],
)
def test_a_bad_tensor_is_named(folder, changes, words):
    edit_tensors(folder, changes)

    assert words in refusal(folder)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_tensors_that_the_config_makes_needless_are_no_fault(folder, dtype):
    with Driver(folder) as driver:
        before, _ = driver.score([1, 2, 3])
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.zeros(8, np.float32)}
    edit_tensors(folder, spare | {"lm_head.weight": table.astype(dtype)})

    with Driver(folder) as driver:
        assert np.array_equal(driver.score([1, 2, 3])[0], before)


def test_a_tied_head_that_differs_from_the_embedding_is_refused_until_it_is_untied(folder):
    head = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].copy()
    head[-1, -1] += 1
    edit_tensors(folder, {"lm_head.weight": head})
    untie = '{"tie_word_embeddings": false}'

    assert f"--json-model-override-args '{untie}'" in refusal(folder)
    program = build_program(read_config(folder, untie))
    used = Checkpoint(folder, program).matrix(program.ops[-1].weight).parts[0]
    assert used.tobytes() == head.tobytes()


def test_two_names_for_one_tensor_are_refused(folder):
    edit_tensors(folder, {"model.final.weight": np.zeros(64, np.float32)})
    program = replace(build_program(read_config(folder)), renames=((".final.", ".norm."),))

    with pytest.raises(StartError, match=r"model\.final\.weight .*stand for the same"):
        Checkpoint(folder, program)


def test_a_missing_shard_is_named(folder):
    shard(folder).unlink()

    assert "part-1.safetensors is missing" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_off_shard_is_named(folder, kept):
    path = shard(folder)
    path.write_bytes(path.read_bytes()[:kept])

    assert "part-1.safetensors is cut off" in refusal(folder)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.uint32])
def test_a_table_of_a_type_that_is_not_read_is_named(folder, dtype):
    edit_tensors(folder, {"d2t": np.zeros(2, dtype), "offsets": np.int32([3, -1])})
    program = replace(build_program(read_config(folder)), ignored=("d2t", "offsets"))
    checkpoint = Checkpoint(folder, program)

    assert checkpoint.integers("offsets").tolist() == [3, -1]
    with pytest.raises(StartError, match=r"d2t holds \w+; it must hold integers"):
        checkpoint.integers("d2t")


def test_a_folder_without_weights_is_refused(folder):
    (folder / "model.safetensors").unlink()

    assert "holds no weights" in refusal(folder)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ({"architectures": ["Olmo2ForCausalLM"]}, "serves, such as Olmo3ForCausalLM."),
        ({"architectures": None}, "names no architecture"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "512"}, "vocab_size is '512'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "xpos"}}, "rope_scaling.rope_type is 'xpos'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
    ],
    ids=str,
)
def test_a_bad_config_names_the_key(folder, override, words):
    assert words in refusal(folder, json_model_override_args=json.dumps(override))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(folder, encoding):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")

    with Driver(folder) as driver:
        assert driver.executor.plan.vocab.config_size == 512


def test_names_may_all_lie_under_a_prefix_beside_spare_ones(folder):
    plain = build_program(read_config(folder))
    program = replace(plain, prefixes=("other.", "text."), ignored=("vision.",))
    table = Checkpoint(folder, plain).matrix(plain.ops[0].table).parts[0].tobytes()
    path = folder / "model.safetensors"
    tensors = {f"text.{name}": tensor for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors | {"vision.weight": np.zeros(1)}, path)

    assert Checkpoint(folder, program).matrix(plain.ops[0].table).parts[0].tobytes() == table
    with pytest.raises(StartError, match=r"vision\.weight is left over"):
        Checkpoint(folder, replace(program, ignored=()))
