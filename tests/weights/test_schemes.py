"""What a config says of quantization: which modules, which flags agree, and what is refused."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from ferrule.utils.errors import StartError
from ferrule.weights.schemes import read_scheme

MODULES = {
    "q": "model.layers.1.self_attn.q_proj",
    "gate": "model.layers.1.mlp.gate_proj",
    "q11": "model.layers.11.self_attn.q_proj",
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


def compressed(layout="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"g": group}}


def scheme(settings, flag="auto"):
    return read_scheme(Path(__file__).parent, {"quantization_config": settings}, flag)


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        (FP8 | {"modules_to_not_convert": ["model.layers.1"]}, "q gate"),
        (FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}, ""),
        (FP8 | {"modules_to_not_convert": [r"model.layers.\d+.self_attn"]}, "q q11"),
        (FP8 | {"ignored_layers": ["q_proj"], "modules_to_not_convert": None}, "q q11"),
        (AWQ | {"modules_to_not_convert": ["gate"]}, "gate"),
        (AWQ | {"modules_to_not_convert": ["layers.1."]}, "q gate"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "gate"),
        (GPTQ | {"dynamic": {r"+:.*\.11\.": {"bits": 8}, "-:.*attn": {}}}, "q"),
        (NVFP4 | {"ignore": ["model.layers.1*"]}, "q gate q11"),
        (NVFP4 | {"exclude_modules": ["model.layers.1.*", "q_proj"]}, "q gate"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {MODULES["q"]: NVFP4}},
            "gate q11",
        ),
        (MIXED | {"quantized_layers": {"model.layers.1": NVFP4}}, "q11"),
        (MIXED | {"quantized_layers": {"model": NVFP4}, "ignore": ["*.mlp.*"]}, "gate"),
        (compressed() | {"ignore": ["re:.*gate$", "re:q_proj", "q_proj", MODULES["q11"]]}, "q11"),
        (compressed() | {"ignore": ["re:.*gate"]}, "gate"),
        (compressed(targets=["re:.*q_proj"]), "gate"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {}}, "q gate q11"),
    ],
)
def test_each_format_lists_modules_by_its_own_rule(settings, left):
    reader = scheme(settings).reader

    assert [short for short, name in MODULES.items() if not reader(name)] == left.split()


def test_the_nearest_key_of_a_mixed_checkpoint_covers_a_module():
    experts = "model.layers.0.mlp.experts"
    layers = {experts: NVFP4, f"{experts}.1": {"quant_algo": "FP8"}}
    reader = scheme(MIXED | {"quantized_layers": layers}).reader

    codes = [reader(f"{experts}.{number}.up_proj").form.code for number in (0, 1, 10)]

    assert codes == ["e2m1", "e4m3", "e2m1"]


def test_what_a_tool_notes_about_its_search_is_no_fault():
    notes = {"damp_percent": 0.01, "true_sequential": True, "meta": {"quantizer": ["x"]}}
    notes |= {"desc_act": False, "lm_head": False, "rotation": None, "model_name_or_path": "m"}

    assert scheme(GPTQ | notes).reader(MODULES["q"]) == scheme(GPTQ).reader(MODULES["q"])


def test_an_unknown_key_in_a_file_of_its_own_is_refused_too(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"rotation": "hadamard"}))

    with pytest.raises(StartError, match=r"quantize_config\.json: rotation is 'hadamard'"):
        read_scheme(tmp_path, {})


def test_a_gptq_override_changes_only_its_modules():
    reader = scheme(GPTQ | {"dynamic": {".*mlp": {"bits": 8, "group_size": 32}}}).reader

    assert reader(MODULES["gate"]).form == ("int8", 32, False)
    assert reader(MODULES["q"]).form == ("int4", 128, False)


@pytest.mark.parametrize(
    ("settings", "agrees", "differs"),
    [
        (None, "fp8 mxfp4", "awq modelopt compressed-tensors"),
        (FP8, "fp8", "mxfp4 modelopt"),
        (AWQ, "awq awq_marlin moe_wna16", "fp8 gptq"),
        (GPTQ, "gptq gptq_marlin", "awq_marlin"),
        (NVFP4, "modelopt modelopt_fp4", "modelopt_fp8 mxfp4"),
        (compressed(), "compressed-tensors", "fp8 w8a8_int8"),
        (compressed("mxfp4-pack-quantized", group_size=32), "mxfp4", "fp8"),
    ],
)
def test_the_flag_must_agree_with_the_checkpoint(settings, agrees, differs):
    for flag in agrees.split():
        assert bool(scheme(settings, flag).at_load) == (settings is None)
    for flag in differs.split():
        with pytest.raises(StartError, match=f"--quantization {flag} "):
            scheme(settings, flag)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'; it must be fp8"),
        ("awq", "must be an object"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size[0] is 0"),
        (AWQ | {"version": "GEMV"}, "version is 'gemv'"),
        (AWQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"bits": 2}, "bits is 2; it must be 4 or 8"),
        (GPTQ | {"bits": 8, "sym": False}, "only symmetric"),
        (GPTQ | {"group_size": 24}, "group_size is 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "quantization_config.rotation is 'hadamard'"),
        (GPTQ | {"dynamic": {".*mlp": {"adapter": {"rank": 8}}}}, "dynamic..*mlp.adapter is"),
        (AWQ | {"desc_act": True}, "desc_act is True"),
        (MIXED | {"quantized_layers": {"model": NVFP4 | {"shift": 1}}}, "model.shift is 1"),
        (compressed(sub_block_structure=[1, 16]), "g.weights.sub_block_structure is"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed(num_bits=3), "num_bits is 3"),
        (compressed("int-quantized"), "num_bits, in int-quantized, is 4"),
        (compressed() | {"ignore": ["re:("]}, "not a regex"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(settings, words):
    with pytest.raises(StartError) as caught:
        scheme(settings)

    assert words in str(caught.value)


def test_a_value_of_any_type_is_read_or_refused():
    rng, read = random.Random(0), 0
    for _ in range(2000):
        settings = inner = json.loads(json.dumps(rng.choice([FP8, AWQ, GPTQ, NVFP4, compressed()])))
        while isinstance(inner[key := rng.choice(list(inner))], dict) and rng.random() < 0.8:
            inner = inner[key]
        inner[key] = rng.choice([None, -1, 0, 2**70, 1.5, True, "", "4", [], [[]], {}, {"a": 1}])
        with suppress(StartError):
            if reader := scheme(settings).reader(MODULES["q"]):
                read += reader.form.row_bytes(64) > 32

    assert 100 < read < 1900
