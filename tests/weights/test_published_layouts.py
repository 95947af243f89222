"""gpt-oss's MXFP4 experts, and the FP8 of Llama 4 and MiMo-V2-Flash, as they are published."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ferrule.weights.config import read_config
from ferrule.weights.forms import Quantized
from ferrule.weights.schemes import read_scheme
from ferrule.weights.sizes import weight_bytes
from tests.support.families import write_family
from tests.support.formats import _fp4, _fp8, edit_config
from tests.support.judge import Judge, scores
from tests.weights.rig import all_parts, open_checkpoint, values

FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}


def mxfp4(stored, exact):
    """transformers says what the blocks stand for."""
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        packed = [_fp4(expert.T, group=32)[0] for expert in stored.pop(name)]
        blocks = torch.stack([p["weight"] for p in packed]).unflatten(2, (-1, 16))
        scales = torch.stack([p["weight_scale"] for p in packed])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": left}


def meta_fp8(stored, exact):
    """compressed-tensors, with a module for each expert and a scale for each row."""
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        stem, _, last = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for number, expert in enumerate(stored.pop(name)):
            pieces = [_fp8(rows, 1) for rows in expert.T.chunk(len(parts))]
            for part, (tensors, _) in zip(parts, pieces, strict=True):
                stored |= {f"{stem}.{number}.{part}.{w}": t for w, t in tensors.items()}
            exact[name][number] = torch.cat([rows for _, rows in pieces]).T
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_CHANNELS}},
        "ignore": ["re:.*self_attn", "re:.*shared_expert", r"re:.*feed_forward\.\w+_proj"],
    }


def modelopt_fp8(stored, exact):
    """The experts stay stacked and transposed, with one scale for them all."""
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        tensors, rounded = _fp8(stored[name].flatten(0, 1), 0)
        stored[name], exact[name] = (t.view_as(exact[name]) for t in (tensors["weight"], rounded))
        stored |= {f"{name}_{word}": tensors[word] for word in ("weight_scale", "input_scale")}
    left = ["*self_attn*", "*shared_expert*", "*feed_forward.[gud]*_proj"]
    return {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": left}


def mimo_fp8(stored, exact):
    """The global layer's blocks run over one head's 48 key rows and its 32 value rows."""
    k, v = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "kv")
    for name in [name for name in exact if name.endswith("_proj.weight") and name not in (k, v)]:
        tensors, exact[name] = _fp8(exact[name], 32, 32)
        stored |= {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale"]}
    heads = zip(exact[k].split(48), exact[v].split(32), strict=True)
    packed = [_fp8(torch.cat(head), 32, 32) for head in heads]
    for name, rows, blocks in [(k, slice(48), slice(2)), (v, slice(48, 80), slice(2, 3))]:
        stored[name] = torch.cat([tensors["weight"][rows] for tensors, _ in packed])
        stored[f"{name}_scale_inv"] = torch.cat([t["weight_scale"][blocks] for t, _ in packed])
        exact[name] = torch.cat([rounded[rows] for _, rounded in packed])
    return FP8_BLOCKS


LAYOUTS = {
    mxfp4: ("gpt_oss", {}, 48),
    meta_fp8: ("llama4_maverick", {}, 12),
    modelopt_fp8: ("llama4_maverick", {}, 12),
    mimo_fp8: ("mimo_v2_flash", {"head_dim": 48, "v_head_dim": 32}, 63),
}


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda pack: pack.__name__)
def written(request, tmp_path_factory):
    """The checkpoint, its dequantized twin, and how many of its matrices have codes."""
    (family, changes, count), root = LAYOUTS[request.param], tmp_path_factory.mktemp("published")
    twin = write_family(root / "twin", family, **changes)
    folder = shutil.copytree(twin, root / "quantized")
    exact = {k: v.float() for k, v in load_file(twin / "model.safetensors").items()}
    stored = {k: v.clone() for k, v in exact.items()}
    edit_config(folder, quantization_config=request.param(stored, exact))
    for place, tensors in ((folder, stored), (twin, exact)):
        own = {k: v.contiguous().clone() for k, v in tensors.items()}
        save_file(own, place / "model.safetensors", {"format": "pt"})
    return folder, twin, count


def test_it_reads_exactly_and_is_held_as_codes(written):
    folder, twin, count = written
    (program, checkpoint), exact = open_checkpoint(folder), all_parts(*open_checkpoint(twin))
    parts, planned = all_parts(program, checkpoint), read_scheme(folder, read_config(folder))

    for part, expected in zip(parts, exact, strict=True):
        np.testing.assert_allclose(values(part), expected, rtol=3e-7)
    assert sum(isinstance(part, Quantized) for part in parts) == count
    assert weight_bytes(program, planned) == weight_bytes(program, checkpoint.scheme)


def test_it_gives_the_logprobs_of_its_twin(written, executor):
    folder, twin, _ = written
    judge, logprobs = Judge(twin), scores(folder, executor=executor)

    # The native kernels round activations to int8 for every code but FP8.
    assert judge.error(logprobs) < (2.5 if "gpt_oss" in str(read_config(folder)) else 1)
    assert abs(logprobs.mean() - judge.expected.mean()) < 0.02


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_it_splits_over_ranks(written, layout):
    assert np.abs(scores(written[0], **layout) - scores(written[0])).mean() < 0.01
