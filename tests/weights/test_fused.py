"""Parts of a fused linear, and experts in stacked tensors, read as if each were stored alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ferrule.program.builder import Builder, ExpertNames, fused_parts
from ferrule.program.parameters import Shard
from ferrule.program.rules import Routing
from ferrule.program.splits import Column
from ferrule.utils.errors import StartError
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.forms import Form, Quantized
from ferrule.weights.readers import Bytes, Fp4
from ferrule.weights.schemes import Scheme
from tests.support.formats import write_quantized
from tests.weights.rig import open_checkpoint, values

EXPERTS, HIDDEN, WIDTH = 3, 64, 96


@pytest.mark.parametrize(
    "form", ["fp8-block", "modelopt-nvfp4", "awq", "gptq-desc-act", "ct-w4-asym"]
)
def test_a_rank_s_rows_of_a_fused_part_are_those_of_the_whole(tmp_path, form):
    for folder in write_quantized(tmp_path, form):
        program, checkpoint = open_checkpoint(folder)
        weight = next(w for w in program.weights if "gate_proj" in str(w))
        stored = weight.parts[0]
        whole, quarter = checkpoint.matrix(weight).parts[0], stored.rows // 4
        for repeats in (1, 2, quarter):
            pieces = [(quarter, Column()), (3 * quarter, Column())]
            parts = fused_parts(stored.module, pieces, repeats)
            held = range(3, quarter), range(quarter + 1, 3 * quarter - 2)
            fused = replace(weight, parts=tuple(parts), shard=Shard(held, range(weight.columns)))

            found = checkpoint.matrix(fused).parts

            shares = values(whole).reshape(repeats, -1, weight.columns)
            expected = np.split(shares, [quarter // repeats], axis=1)
            for part, rows, wanted in zip(found, held, expected, strict=True):
                assert type(part) is type(whole)
                assert np.array_equal(values(part), wanted.reshape(-1, weight.columns)[rows])


def opened(folder, names, tensors, reader=None):
    b = Builder(1e-6)
    x = b.embed("embed", 8, HIDDEN).value
    b.experts(names, x, b.router("router", x, EXPERTS), Routing(2), WIDTH, "silu")
    program = b.finish(8, "float32")
    others = {"embed.weight": torch.ones(8, HIDDEN), "router.weight": torch.ones(EXPERTS, HIDDEN)}
    stored = {name: tensor.contiguous() for name, tensor in (tensors | others).items()}
    save_file(stored, folder / "model.safetensors")
    scheme = Scheme(lambda module: reader if "experts" in module else None)
    return Checkpoint(folder, program, scheme), *program.weights[2:]


def in_floats(name, rows, columns):
    exact = torch.randn(EXPERTS, rows, columns)
    return {name: exact.mT}, exact


def in_fp8(name, rows, columns):
    codes = torch.randn(EXPERTS, rows, columns).to(torch.float8_e4m3fn)
    scales = torch.rand(EXPERTS, rows // 32, columns // 32)
    exact = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    return {name: codes.mT, f"{name}_scale_inv": scales.mT}, exact


def in_mxfp4(name, rows, columns):
    blocks = torch.randint(256, (EXPERTS, rows, columns // 32, 16), dtype=torch.uint8)
    exponents = torch.randint(124, 130, blocks.shape[:3], dtype=torch.uint8)
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(3).long()
    exact = torch.cat([table, -table])[codes] * 2.0 ** (exponents[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}, exact.flatten(2)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("write", "reader"),
    [
        (in_floats, None),
        (in_fp8, Bytes(Form("e4m3", 32), block_rows=32)),
        (in_mxfp4, Fp4(Form("e2m1", 32), "weight")),
    ],
)
def test_a_rank_s_share_of_stacked_experts_with_biases(tmp_path, write, reader, interleaved):
    torch.manual_seed(0)
    tensors, gate_up = write("experts.gate_up_proj", 2 * WIDTH, HIDDEN)
    more, down = write("experts.down_proj", HIDDEN, WIDTH)
    biases = torch.randn(EXPERTS, 2 * WIDTH)
    more |= {"experts.gate_up_proj_bias": biases, "experts.down_proj_bias": torch.ones(3, HIDDEN)}
    names = ExpertNames(bias=True, transposed=True, interleaved=interleaved)
    checkpoint, *weights = opened(tmp_path, names, tensors | more, reader)
    own = range(32, WIDTH)
    shards = Shard((own, own), range(HIDDEN)), Shard((range(HIDDEN),), own)

    (first,), (second,) = (
        checkpoint.matrices(replace(w, weight=replace(w.weight, shard=shard), shard=range(2, 3)))
        for w, shard in zip(weights, shards, strict=True)
    )

    rows = np.arange(2 * WIDTH)
    rows = (rows.reshape(-1, 2).T if interleaved else rows.reshape(2, -1))[:, own].ravel()
    assert all(isinstance(p, Quantized) == bool(reader) for p in first.parts + second.parts)
    assert np.array_equal(np.concatenate(list(map(values, first.parts))), gate_up[2, rows])
    assert np.array_equal(first.bias, biases[2, rows])
    assert np.array_equal(values(second.parts[0]), down[2, :, own])
    assert not second.bias.any()  # The rank with the first columns adds it.


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"experts.down_proj": (2, HIDDEN, WIDTH)}, r"down_proj has the shape \[2, 64, 96\]"),
        ({"experts.down_proj": (3, WIDTH, HIDDEN)}, r"calls for \[3, 64, 96\]"),
        ({"experts.down_proj_bias": (3, HIDDEN)}, "experts.down_proj_bias is left over"),
        ({"experts.down_proj_bias": (5, HIDDEN)}, "calls for 3 experts"),
        ({"experts.1.down_proj.weight": (HIDDEN, WIDTH)}, "stand for the same one"),
    ],
)
def test_a_wrong_stacked_tensor_is_refused_by_its_stored_name(tmp_path, change, complaint):
    shapes = {
        "experts.gate_up_proj": (3, 2 * WIDTH, HIDDEN),
        "experts.down_proj": (3, HIDDEN, WIDTH),
    }
    tensors = {name: torch.ones(shape) for name, shape in (shapes | change).items()}

    with pytest.raises(StartError, match=complaint):
        opened(tmp_path, ExpertNames(), tensors)
