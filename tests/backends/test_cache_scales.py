"""An FP8 KV cache holds keys and values divided by the checkpoint's scales."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule.cli.main import main
from ferrule.models import llama
from ferrule.utils.errors import StartError
from tests.support.checkpoints import write_llama
from tests.support.driver import Driver
from tests.support.families import write_family

TOKENS = np.random.default_rng(0).integers(300, size=24).tolist()
FP8 = {"kv_cache_dtype": "fp8_e4m3", "max_total_tokens": 256, "context_length": 64}
TORCH = {"executor": "torch", "cuda_graph_max_bs": 0, "dtype": "float32"}
EXECUTORS = {
    "native": {},
    "torch": TORCH | {"attention_backend": "torch_native"},
    "triton": TORCH | {"attention_backend": "triton"},
    "two ranks": {"tp_size": 2},
}
SPELLINGS = {
    "plain": ("k_scale", "v_scale"),
    "modelopt": ("k_proj.k_scale", "v_proj.v_scale"),
    "shared": ("kv_scale", "kv_scale"),
}


def scores(folder, **options):
    with Driver(folder, **FP8 | options) as driver:
        return driver.score(TOKENS)[0]


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: np.array(t) for name, t in tensors.items()}, path)


def enlarge(folder, key_name, value_name):
    """The same function, with keys and values far past FP8's 448, and the scales for them."""
    tensors, changes = load_file(folder / "model.safetensors"), {}
    for layer, (key, value) in enumerate([(2048, 512), (1024, 4096)]):
        at, value = f"model.layers.{layer}.self_attn.", key if key_name == value_name else value
        for part, factor in {"q": 1 / key, "k": key, "v": value, "o": 1 / value}.items():
            weight = tensors[name := f"{at}{part}_proj.weight"]
            changes[name] = (weight.astype(np.float32) * factor).astype(weight.dtype)
        changes |= {at + key_name: np.float32(key), at + value_name: np.float32(value)}
    add_tensors(folder, changes)


@pytest.mark.parametrize(
    ("executor", "spelling"),
    [*((name, "plain") for name in EXECUTORS), ("native", "modelopt"), ("native", "shared")],
)
def test_large_keys_and_values_do_not_clip(tmp_path, executor, spelling):
    folder = write_llama(tmp_path)
    expected = scores(folder, **EXECUTORS[executor])

    enlarge(folder, *SPELLINGS[spelling])

    assert np.abs(scores(folder, **EXECUTORS[executor]) - expected).mean() < 0.01


@pytest.mark.parametrize("executor", ["native", "torch"])
def test_a_latent_cache_is_scaled_too(tmp_path, executor):
    folder = write_family(tmp_path, "deepseek_v3", first_k_dense_replace=3)
    expected = scores(folder, **EXECUTORS[executor])

    def error(scale):
        names = (f"model.layers.{layer}.self_attn.k_scale" for layer in range(3))
        add_tensors(folder, dict.fromkeys(names, np.float32(scale)))
        return np.abs(scores(folder, **EXECUTORS[executor]) - expected).mean()

    # A power of two moves only the exponents, until values clip.
    assert error(2**-3) < 0.05 < 0.2 < error(2**-12)


def test_a_16_bit_cache_takes_no_scale_or_offset(tmp_path):
    folder = write_llama(tmp_path)
    expected = scores(folder, kv_cache_dtype="auto")

    at = "model.layers.0.self_attn."
    add_tensors(folder, {at + "k_scale": np.float32(0.3), at + "k_proj.k_bias": np.ones(4, "f4")})

    assert np.array_equal(scores(folder, kv_cache_dtype="auto"), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k_proj.k_bias", np.float32([0, 0.5])),
        ("v_zero_point", np.int8(3)),
        ("k_scale", np.float32(0)),
        ("v_scale", np.float32("nan")),
    ],
)
def test_what_an_fp8_cache_cannot_apply_is_refused_by_name(tmp_path, name, value):
    add_tensors(write_llama(tmp_path), {f"model.layers.1.self_attn.{name}": value})

    with pytest.raises(StartError, match=f"{name} .* --kv-cache-dtype auto"):
        scores(tmp_path)


def test_plan_refuses_the_scales_that_serve_would(tmp_path, capsys):
    add_tensors(write_llama(tmp_path), {"model.layers.1.self_attn.v_zero_point": np.int8(3)})
    line = ["plan", str(tmp_path), "--device-memory", "80G"]

    assert main(line) == 0
    assert main([*line, "--kv-cache-dtype", "fp8_e4m3"]) == 1
    assert "v_zero_point is not zero" in capsys.readouterr().err


def test_scales_for_a_narrower_cache_are_refused(tmp_path):
    settings = {"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}
    write_llama(tmp_path, quantization_config=settings)
    add_tensors(tmp_path, {"model.layers.1.self_attn.k_proj.k_scale": np.float32(0.1)})

    with pytest.raises(StartError, match="k_scale is for a cache of 4 bits"):
        scores(tmp_path)


@pytest.mark.parametrize("executor", ["native", "torch"])
def test_a_layer_that_shares_a_cache_uses_its_writer_s_scales(tmp_path, monkeypatch, executor):
    mixed = {}

    def share(b, q, *rest, **options):
        """The second layer reads the first one's keys and values."""
        if "layers.0" in b._path:
            mixed[0] = attention(b, q, *rest, **options)
            return mixed[0]
        return b.shared_attention(q, mixed[0])

    attention, folder = llama.Builder.attention, write_llama(tmp_path)
    unshared = scores(folder, **EXECUTORS[executor])
    monkeypatch.setattr(llama.Builder, "attention", share)
    expected = scores(folder, **EXECUTORS[executor])
    factors = {"q": 1 / 2048, "k": 2048, "v": 512, "o": 1 / 512}
    changes = {
        name: (weight.astype(np.float32) * factors[name.split(".")[4][0]]).astype(weight.dtype)
        for name, weight in load_file(folder / "model.safetensors").items()
        if "self_attn" in name
    }
    scales = {f"model.layers.0.self_attn.{p}_scale": np.float32(factors[p]) for p in "kv"}
    add_tensors(folder, changes | scales)

    assert np.abs(scores(folder, **EXECUTORS[executor]) - expected).max() < 1e-3
    assert np.abs(unshared - expected).mean() > 0.05
