"""Writes a small random model in each quantized format, and its dequantized twin in float32.

compressed-tensors writes and dequantizes its own formats. The others are written here.
"""

import json
from functools import partial

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support.oracle import random_model

# Neither size is a multiple of 128, so blocks are ragged both ways.
SIZES = {"hidden_size": 192, "intermediate_size": 320}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_quantized(root, name, model_type="llama", **config):
    """The folders of the checkpoint and of its twin."""
    model = random_model(model_type, **SIZES | config)
    folder, twin = root / name, root / f"{name}-twin"
    model.save_pretrained(twin)
    exact = load_file(twin / "model.safetensors")
    folder.mkdir()
    (folder / "config.json").write_bytes((twin / "config.json").read_bytes())
    stored = FORMATS[name](folder, exact)
    save_file({k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors")
    save_file(
        {k: v.contiguous() for k, v in exact.items()}, twin / "model.safetensors", {"format": "pt"}
    )
    return folder, twin


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _linears(tensors):
    return [
        name.removesuffix(".weight") for name in tensors if "_proj" in name and "weight" in name
    ]


def _own(pack, settings, file=None, left=()):
    """`pack` gives a weight's tensors, and the values that they stand for."""

    def write(folder, exact):
        stored = dict(exact)
        for module in _linears(exact):
            if not module.endswith(left):
                tensors, exact[f"{module}.weight"] = pack(stored.pop(f"{module}.weight"))
                stored |= {f"{module}.{word}": tensor for word, tensor in tensors.items()}
        if file:
            (folder / file).write_text(json.dumps(settings))
        else:
            edit_config(folder, quantization_config=settings)
        return stored

    return write


def _blockwise(reduce, weight, rows, columns):
    bands = weight.split(rows or len(weight))
    return torch.tensor([[reduce(b) for b in band.split(columns, 1)] for band in bands])


def _spread(scales, weight, rows, columns):
    wide = scales.float().repeat_interleave(rows or len(weight), 0).repeat_interleave(columns, 1)
    return wide[: len(weight), : weight.shape[1]]


def _fp8(weight, rows, columns=None, word="weight_scale", dtype=torch.float32):
    columns = columns or weight.shape[1]
    scales = _blockwise(lambda block: block.abs().max() / 448, weight, rows, columns)
    # Blocks of random weights have nearly equal scales, which would hide a wrong index.
    scales = (scales * (1 + 3 * torch.rand_like(scales))).to(dtype)
    wide = _spread(scales, weight, rows, columns)
    codes = (weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, word: scales if rows else scales.reshape(())}
    return tensors | {"input_scale": torch.tensor(0.5)}, codes.float() * wide


def _mxfp8(weight):
    exponents = weight.abs().unflatten(1, (-1, 32)).amax(-1).log2().ceil() - 8
    wide = 2 ** exponents.repeat_interleave(32, 1)
    codes = (weight / wide).to(torch.float8_e4m3fn)
    return {
        "weight": codes,
        "weight_scale": (exponents + 127).to(torch.uint8),
    }, codes.float() * wide


def _fp4(weight, group):
    largest = weight.abs().unflatten(1, (-1, group)).amax(-1)
    if group == 16:
        overall = largest.max() / (6 * 448)
        stored = (largest / 6 / overall).to(torch.float8_e4m3fn)
        tensors, scales = {"weight_scale_2": overall}, stored.float() * overall
    else:
        stored = (largest.log2().floor() - 2 + 127).to(torch.uint8)
        tensors, scales = {}, 2 ** (stored.float() - 127)
    wide = scales.repeat_interleave(group, 1)
    codes = ((weight / wide)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return tensors | {"weight": packed, "weight_scale": stored}, E2M1[codes] * wide


def _words(codes, bits, places=None):
    """Packs along the last axis; `places` lists the code that each field of a word holds."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., places or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _integers(weight, bits, group, symmetric, shuffled=False):
    columns, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(columns) // (group if group > 0 else columns)
    if shuffled:  # Linears that share their input share their order.
        groups = groups[np.random.default_rng(columns).permutation(columns)]
    spans = [weight[:, groups == g].abs().amax(1) for g in groups.unique()]
    scales = (2 * torch.stack(spans, 1) / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape)
        zeros[torch.rand(scales.shape) < 0.05] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def _awq(weight, group):
    codes, scales, zeros, _, exact = _integers(weight, 4, group, symmetric=False)
    words = partial(_words, bits=4, places=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}, exact


def _gptq(file=None, left=(), **settings):
    def pack(weight):
        bits, shuffled = settings["bits"], settings.get("desc_act")
        made = _integers(weight, bits, settings["group_size"], settings["sym"], shuffled)
        codes, scales, zeros, groups, exact = made
        # As GPTQModel does, on whole words: a zero point of 0 borrows from its neighbour.
        ones = _words(torch.ones_like(zeros.T), bits)
        qzeros = _words(zeros.T, bits) - ones * (settings.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros}
        bias = torch.zeros(len(weight), dtype=torch.float16)
        return tensors | {"scales": scales.T, "g_idx": groups, "bias": bias}, exact

    return _own(pack, settings if file else settings | {"quant_method": "gptq"}, file, left)


def _actorder(weight):
    """compressed-tensors no longer writes weight_g_idx, which published checkpoints have."""
    codes, scales, _, groups, exact = _integers(weight, 4, 64, symmetric=True, shuffled=True)
    tensors = {"weight_packed": _words(codes, 4), "weight_scale": scales, "weight_g_idx": groups}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, exact


def _compressed(*groups, ignore=("lm_head",)):
    """Each group is a preset's name or a whole scheme."""

    def write(folder, exact):
        model = torch.nn.Module()
        for name, weight in exact.items():
            if weight.ndim == 2:
                _add(model, name.removesuffix(".weight"), weight)
        schemes = {
            g if isinstance(g, str) else f"group_{i}": ["Linear"] if isinstance(g, str) else g
            for i, g in enumerate(groups)
        }
        config = QuantizationConfig(config_groups=schemes, ignore=list(ignore))
        apply_quantization_config(model, config, show_progress=False)
        stored = {name: tensor for name, tensor in exact.items() if tensor.ndim != 2}
        for name, module in model.named_modules():
            if hasattr(module, "quantization_scheme"):
                exact[f"{name}.weight"] = _calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        compressor.update_config(folder)
        return stored | model.state_dict()

    return write


def _add(parent, path, weight):
    *above, last = path.split(".")
    for word in above:
        if not hasattr(parent, word):
            parent.add_module(word, torch.nn.Module())
        parent = getattr(parent, word)
    kind, shape = (
        (torch.nn.Embedding, weight.shape)
        if last == "embed_tokens"
        else (partial(torch.nn.Linear, bias=False), weight.shape[::-1])
    )
    module = kind(*shape)
    module.weight.data = weight.clone()
    parent.add_module(last, module)


@torch.no_grad()
def _calibrate(module):
    args, weight = module.quantization_scheme.weights, module.weight
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(1)
    columns = args.group_size or weight.shape[1]
    if args.strategy in ("block", "tensor"):
        sides = args.block_structure or (0, columns)
        low, high = (_blockwise(f, weight, *sides) for f in (torch.min, torch.max))
    else:
        low, high = weight.unflatten(1, (-1, columns)).aminmax(dim=-1)
    overall = None
    if args.strategy == "tensor_group":
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(low, high, args, overall)
    shape = module.weight_scale.shape
    module.weight_scale.copy_(scales.bfloat16().reshape(shape))
    module.weight_zero_point.copy_(zeros.reshape(shape))
    return fake_quantize(
        weight, module.weight_scale, module.weight_zero_point, args, global_scale=overall
    )


def _scheme(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_BLOCKS = partial(_fp8, rows=128, columns=128, word="weight_scale_inv")
_BLOCK_SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}

FORMATS = {
    "fp8-tensor": _own(
        partial(_fp8, rows=0),
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    "fp8-channel": _own(partial(_fp8, rows=1), {"quant_method": "fbgemm_fp8"}),
    "fp8-block": _own(_BLOCKS, _BLOCK_SETTINGS),
    "fp8-block-bf16": _own(
        partial(_BLOCKS, dtype=torch.bfloat16),
        _BLOCK_SETTINGS | {"modules_to_not_convert": ["model.layers.1.self_attn.k_proj"]},
        left="layers.1.self_attn.k_proj",
    ),
    "modelopt-fp8": _own(partial(_fp8, rows=0), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt-nvfp4": _own(
        partial(_fp4, group=16),
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.o_*"]}},
        "hf_quant_config.json",
        left="o_proj",
    ),
    "modelopt-mxfp4": _own(partial(_fp4, group=32), {"quant_algo": "MXFP4"}),
    "modelopt-mxfp8": _own(_mxfp8, {"quant_algo": "MXFP8", "group_size": 32}),
    "awq": _own(
        partial(_awq, group=64),
        {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["down"]},
        left="down_proj",
    ),
    "awq-old": _own(
        partial(_awq, group=32),
        {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        "quant_config.json",
    ),
    "gptq": _gptq(bits=4, group_size=128, sym=True),
    "gptq-desc-act": _gptq(
        "quantize_config.json", bits=4, group_size=128, sym=False, desc_act=True
    ),
    "gptq-v2": _gptq(bits=4, group_size=32, sym=False, checkpoint_format="gptq_v2"),
    "gptq-one-group": _gptq(
        left="o_proj", bits=4, group_size=-1, sym=False, dynamic={r"-:.*\.o_proj": {}}
    ),
    "gptq-8": _gptq(bits=8, group_size=64, sym=True, desc_act=True),
    "ct-w4": _compressed(_scheme(**_INT4), ignore=["lm_head", "re:.*1.mlp.up_proj"]),
    "ct-w4-asym": _compressed(_scheme(**_INT4, symmetric=False)),
    "ct-w4-channel": _compressed(_scheme(num_bits=4, strategy="channel", symmetric=False)),
    "ct-w4-actorder": _own(
        _actorder,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": _scheme(**_INT4, actorder="group")},
        },
    ),
    "ct-w8": _compressed(_scheme(**_INT4 | {"num_bits": 8})),
    "ct-w8a8": _compressed("W8A8"),
    "ct-fp8": _compressed("FP8"),
    "ct-fp8-channel": _compressed("FP8_DYNAMIC"),
    "ct-fp8-block": _compressed("FP8_BLOCK"),
    "ct-mxfp8": _compressed("MXFP8"),
    "ct-nvfp4": _compressed("NVFP4"),
    "ct-mxfp4": _compressed("MXFP4A16"),
    # The embedding and the head too.
    "ct-mixed": _compressed(
        _scheme(["Linear", "Embedding"], **_INT4),
        _scheme(["re:.*mlp"], num_bits=8, strategy="channel"),
        _scheme(["model.layers.0.mlp.down_proj"], num_bits=8, type="float", strategy="tensor"),
        ignore=[],
    ),
}
