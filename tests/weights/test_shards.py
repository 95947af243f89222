"""A rank's shard holds the very values of the whole weight, in any format, and reads no more."""

from dataclasses import replace

import numpy as np
import pytest

from ferrule.config.mesh import Mesh
from ferrule.planning.placement import place
from ferrule.program.parameters import Weight
from ferrule.weights.forms import Quantized
from ferrule.weights.quantize import QUANTIZERS
from tests.support.checkpoints import write_llama
from tests.support.formats import FORMATS, write_quantized
from tests.weights.rig import open_checkpoint, values


def check_shards(program, checkpoint):
    """Gives the columns at which a quantized shard began."""
    starts = set()
    for rank in range(3):
        for weight in place(program, Mesh(ranks=3), rank).weights:
            if not isinstance(weight, Weight):
                continue
            whole, own = checkpoint.matrix(replace(weight, shard=None)), checkpoint.matrix(weight)
            columns = weight.held.columns
            for all_rows, part, rows in zip(whole.parts, own.parts, weight.held.rows, strict=True):
                np.testing.assert_allclose(values(part), values(all_rows)[rows][:, columns], 1e-6)
                assert isinstance(part, Quantized) <= bool(checkpoint.scheme.form(weight))
                starts |= {columns.start} if isinstance(part, Quantized) else set()
    return starts


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_is_cut_anywhere(tmp_path, name):
    folder, _ = write_quantized(tmp_path, name, num_hidden_layers=2)

    starts = check_shards(*open_checkpoint(folder))

    # Columns that are stored out of order are expanded. Others stay codes, even inside a block.
    permuted = name in ("gptq-desc-act", "gptq-8", "ct-w4-actorder")
    assert starts == {0} if permuted else starts & {160, 224}


@pytest.mark.parametrize("quantization", QUANTIZERS)
def test_quantizing_a_shard_gives_the_codes_of_the_whole(tmp_path, quantization):
    folder = write_llama(tmp_path, hidden_size=192, num_attention_heads=6, intermediate_size=320)

    assert 224 in check_shards(*open_checkpoint(folder, quantization))


@pytest.mark.parametrize("quantization", QUANTIZERS)
def test_a_shard_that_cannot_hold_codes_is_still_rounded_to_them(tmp_path, quantization):
    folder = write_llama(tmp_path, hidden_size=144, num_attention_heads=6)
    program, checkpoint = open_checkpoint(folder, quantization)

    check_shards(program, checkpoint)

    shards = place(program, Mesh(ranks=3), 1).weights
    outputs = [w for w in shards if isinstance(w, Weight) and "o_proj" in w.parts[0].module]
    assert {checkpoint.scheme.form(weight) for weight in outputs} == {None}


@pytest.mark.parametrize("name", ["fp8-block", "awq-old", "gptq-v2", "ct-nvfp4"])
def test_a_reader_is_shown_only_the_blocks_around_the_shard(tmp_path, name, monkeypatch):
    folder, _ = write_quantized(tmp_path, name, intermediate_size=1024, num_hidden_layers=1)
    program, checkpoint = open_checkpoint(folder)
    reader, shapes = type(checkpoint.scheme.reader("model.layers.0.mlp.up_proj")), []
    read = reader.read
    monkeypatch.setattr(
        reader, "read", lambda r, m: shapes.append((m.rows, m.columns)) or read(r, m)
    )

    for weight in place(program, Mesh(ranks=4), 2).weights:
        if isinstance(weight, Weight) and "mlp" in weight.parts[0].module:
            checkpoint.matrix(weight)

    assert shapes == [(256, 192), (256, 192), (192, 256)]
