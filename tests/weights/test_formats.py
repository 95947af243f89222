"""Each quantized format reads as its dequantized twin, and a bad one is refused by name."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule.program.parameters import ExpertWeights, HeadWeights, Vector
from ferrule.utils.errors import StartError
from ferrule.weights.config import read_config
from ferrule.weights.dummy import DummyCheckpoint
from ferrule.weights.forms import Quantized
from ferrule.weights.quantize import QUANTIZERS
from ferrule.weights.schemes import read_scheme
from ferrule.weights.sizes import weight_bytes
from tests.support.driver import Driver
from tests.support.families import write_family
from tests.support.formats import FORMATS, edit_config, write_quantized
from tests.support.oracle import Oracle, random_tokens
from tests.weights.rig import all_parts, open_checkpoint, values

UP = "model.layers.0.mlp.up_proj"
NAN = float("nan")
DEEPSEEK = {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 192,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return cache(lambda name: write_quantized(root, name))


def held_bytes(program, checkpoint):
    """Also checks what Quantized promises."""
    total = sum(4 * w.size for w in program.weights if isinstance(w, Vector))
    for part in all_parts(program, checkpoint):
        arrays = [part]
        if isinstance(part, Quantized):
            arrays = [
                a for a in (part.codes, part.scales, part.row_scales, part.zeros) if a is not None
            ]
            scale_type = np.float32 if part.code == "e4m3" else np.float16
            assert [a.dtype for a in arrays] == [np.uint8, scale_type, np.float32, np.uint8][
                : len(arrays)
            ]
            assert part.group % 16 == 0
        assert all(array.flags.c_contiguous for array in arrays)
        total += sum(array.nbytes for array in arrays)
    return total


def assert_same_values(folder, twin):
    found, expected = (all_parts(*open_checkpoint(f)) for f in (folder, twin))
    for part, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(values(part), exact, rtol=3e-7)
    return found


def changed_copy(folder, tmp_path, changes):
    """A change is a tensor, None to remove one, or a value for the last element."""
    copy = shutil.copytree(folder, tmp_path / "changed")
    tensors = load_file(folder / "model.safetensors")
    for name, change in changes.items():
        if isinstance(change, int | float):
            tensors[name] = tensors[name].clone()
            tensors[name].view(-1)[-1] = change
        else:
            tensors[name] = change
    save_file({k: v for k, v in tensors.items() if v is not None}, copy / "model.safetensors")
    return copy


def refusal(folder, **options):
    with pytest.raises(StartError) as caught:
        all_parts(*open_checkpoint(folder, **options))
    return str(caught.value)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_exactly_and_stays_small(written, name):
    parts = assert_same_values(*written(name))

    # Of 14 linears, those that are listed stay dense, with any that are fused to them.
    dense = {"fp8-block-bf16": 3, "modelopt-nvfp4": 2, "awq": 2, "gptq-one-group": 2, "ct-w4": 2}
    assert sum(isinstance(part, Quantized) for part in parts) == 14 - dense.get(name, 0)


@pytest.mark.parametrize("name", FORMATS)
def test_the_config_alone_gives_the_bytes_held(written, name):
    folder, _ = written(name)
    program, checkpoint = open_checkpoint(folder, dtype="bfloat16")
    scheme = read_scheme(folder, read_config(folder))
    dummy = DummyCheckpoint(program, scheme)

    assert weight_bytes(program, scheme) == held_bytes(program, checkpoint)
    assert weight_bytes(program, scheme) == held_bytes(program, dummy)
    assert all(0.015 < values(part).std() < 0.025 for part in all_parts(program, dummy))


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_logprobs_of_its_twin(written, executor, name):
    folder, twin = written(name)
    # The native kernels round activations to int8 for every code but FP8.
    limit = 1 if "fp8" in name else 2.5

    assert Oracle(twin).error(folder, executor=executor) < limit


@pytest.mark.parametrize(("name", "limit"), [("fp8", 1), ("mxfp4", 2.5)])
def test_the_flag_quantizes_the_hidden_weights_at_load(written, executor, tmp_path, name, limit):
    _, floats = written("gptq-8")
    tensors = load_file(floats / "model.safetensors")
    hidden = {k: v.numpy() for k, v in tensors.items() if "_proj" in k}
    rounded = {k: torch.tensor(QUANTIZERS[name]["hidden"](v).expand()) for k, v in hidden.items()}
    oracle = Oracle(changed_copy(floats, tmp_path, rounded))

    assert oracle.error(floats, executor=executor, quantization=name) < limit < oracle.error(floats)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_torch_serves_a_tied_vocabulary_that_is_quantized_at_load(tmp_path, name):
    folder, rounded = write_family(tmp_path / "floats", "qwen3"), {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        if tensor.dim() == 2:
            quantizer = QUANTIZERS[name]["hidden" if "_proj" in key else "vocabulary"]
            rounded[key] = torch.tensor(quantizer(tensor.float().numpy()).expand())

    def logprobs(folder, **options):
        with Driver(folder, executor="torch", dtype="float32", **options) as driver:
            return driver.score(random_tokens(20))[0]

    expected = logprobs(changed_copy(folder, tmp_path, rounded))
    np.testing.assert_allclose(logprobs(folder, quantization=name), expected, atol=1e-3)
    assert np.abs(logprobs(folder) - expected).max() > 0.01


def test_one_expert_whose_parts_differ_in_order_makes_all_dense(tmp_path):
    folder, _ = write_quantized(tmp_path, "gptq-desc-act", "deepseek_v3", **DEEPSEEK)
    plain = {"model.layers.1.mlp.experts.2.up_proj.g_idx": torch.arange(192) // 128}
    program, checkpoint = open_checkpoint(changed_copy(folder, tmp_path, plain))
    gate_up, down = (w for w in program.weights if isinstance(w, ExpertWeights))

    assert {type(m.parts[0]) for m in checkpoint.matrices(gate_up)} == {np.ndarray}
    assert {type(m.parts[0]) for m in checkpoint.matrices(down)} == {Quantized}


@pytest.mark.parametrize("name", ["fp8-block", "awq-old", "gptq-desc-act", "ct-nvfp4"])
def test_experts_stay_quantized_and_heads_and_routers_are_dense(tmp_path, name):
    folder, twin = write_quantized(tmp_path, name, "deepseek_v3", **DEEPSEEK)
    assert_same_values(folder, twin)
    program, checkpoint = open_checkpoint(folder, dtype="float16")

    def kinds(wanted):
        matrices = (m for w in program.weights if type(w) is wanted for m in checkpoint.matrices(w))
        return {getattr(part, "dtype", Quantized) for m in matrices for part in m.parts}

    (router,) = (w for w in program.weights if getattr(w, "role", "") == "router")
    assert kinds(ExpertWeights) == {Quantized}
    assert kinds(HeadWeights) == {np.dtype(np.float16)}
    assert checkpoint.matrix(router).parts[0].dtype == np.float32
    assert weight_bytes(program, checkpoint.scheme) == held_bytes(program, checkpoint)


def test_stacked_experts_are_quantized_at_load_and_refused_in_a_type_that_no_config_names(tmp_path):
    _, twin = write_quantized(tmp_path, "fp8-block", "deepseek_v3", **DEEPSEEK)
    tensors, path = load_file(twin / "model.safetensors"), "model.layers.1.mlp.experts"
    changes = {name: None for name in tensors if name.startswith(path)}
    for stacked, words in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        each = [
            torch.cat([tensors[f"{path}.{e}.{w}_proj.weight"] for w in words]) for e in range(4)
        ]
        changes[f"{path}.{stacked}"] = torch.stack(each)
    folder = changed_copy(twin, tmp_path / "floats", changes)
    fp8 = {f"{path}.down_proj": changes[f"{path}.down_proj"].to(torch.float8_e4m3fn)}

    found, expected = (all_parts(*open_checkpoint(f, "fp8")) for f in (folder, twin))
    assert [type(part) for part in found] == [type(part) for part in expected]
    assert all(np.array_equal(values(a), values(b)) for a, b in zip(found, expected, strict=True))
    assert "down_proj holds float8_e4m3fn; config.json calls" in refusal(
        changed_copy(folder, tmp_path, fp8)
    )


def test_a_module_left_in_floats_without_a_word_is_read_and_planned_so(written, tmp_path):
    folder, twin = written("fp8-block")
    exact = load_file(twin / "model.safetensors")[f"{UP}.weight"]
    copy = changed_copy(folder, tmp_path, {f"{UP}.weight": exact, f"{UP}.weight_scale_inv": None})
    program, checkpoint = open_checkpoint(copy)

    assert sum(isinstance(part, Quantized) for part in assert_same_values(copy, twin)) == 12
    assert weight_bytes(program, checkpoint.scheme) == held_bytes(program, checkpoint)


def test_parts_in_different_orders_are_dense(written, tmp_path):
    folder, _ = written("gptq-desc-act")
    plain = torch.arange(192, dtype=torch.int32) // 128
    parts = all_parts(*open_checkpoint(changed_copy(folder, tmp_path, {f"{UP}.g_idx": plain})))

    assert sum(isinstance(part, Quantized) for part in parts) == 12


@pytest.mark.parametrize(
    ("name", "word", "change", "fault"),
    [
        ("fp8-block", "weight_scale_inv", None, "is missing"),
        ("fp8-block", "weight_scale_inv", torch.ones(2, 3), "has the shape [2, 3]"),
        ("fp8-block", "weight_scale_inv", torch.ones(()), "has the shape []"),
        ("fp8-block", "weight_scale_inv", NAN, "holds a scale that is NaN"),
        ("fp8-block", "weight", torch.ones(320, 192), "holds float32"),
        ("fp8-block", "weight", torch.ones(320, 192).to(torch.float8_e5m2), "holds F8_E5M2"),
        ("fp8-block", "weight", NAN, "holds NaN"),
        ("fp8-block", "weight", -NAN, "holds NaN"),
        ("fp8-block", "pre_quant_scale", torch.ones(192), "is left over"),
        ("fp8-tensor", "weight_scale", float("inf"), "holds a scale that is NaN or infinite"),
        ("modelopt-nvfp4", "weight_scale", NAN, "holds a scale that is NaN"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt-nvfp4", "weight_scale_2", 3e38, "holds a scale too large"),
        ("ct-nvfp4", "weight_global_scale", 0.0, "holds a scale too large"),
        ("ct-mxfp4", "weight_scale", 255, "holds a scale that is NaN"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qweight", torch.ones(24, 320, dtype=torch.int32), "has the shape [24, 320]"),
        ("awq", "scales", NAN, "holds a scale that is NaN"),
        ("gptq", "qzeros", 0, "is not symmetric"),
        ("gptq", "bias", 1.0, "is not zero"),
        ("gptq", "g_idx", 2, "does not put 128 columns in each group"),
        ("gptq", "g_idx", -1, "does not put"),
        ("gptq", "g_idx", 0, "does not put"),
        ("ct-w4", "weight_shape", 190, "is not [320, 192]"),
        ("ct-w4-asym", "weight_zero_point", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(written, tmp_path, name, word, change, fault):
    copy = changed_copy(written(name)[0], tmp_path, {f"{UP}.{word}": change})

    assert f"{UP}.{word} {fault}" in refusal(copy)


def test_a_float_that_cannot_be_held_is_named(written, tmp_path):
    _, twin = written("fp8-block")
    large = changed_copy(twin, tmp_path / "large", {f"{UP}.weight": 1e5})
    nan = changed_copy(twin, tmp_path, {f"{UP}.weight": NAN})

    assert f"{UP}.weight holds a value too large" in refusal(large, dtype="float16")
    assert f"{UP}.weight holds NaN" in refusal(nan, quantization="mxfp4")


def test_a_quantized_module_that_the_list_leaves_out_is_named(written, tmp_path):
    copy = changed_copy(written("fp8-tensor")[0], tmp_path, {})
    edit_config(copy, quantization_config={"quant_method": "fp8", "ignored_layers": [UP]})

    assert f"{UP}.weight holds float8_e4m3fn" in refusal(copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_read_like_clean_ones(written, tmp_path, encoding):
    folder, twin = written("gptq-desc-act")
    path = changed_copy(folder, tmp_path, {}) / "quantize_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")

    assert_same_values(path.parent, twin)
