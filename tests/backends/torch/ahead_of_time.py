"""`python -m tests.backends.torch.ahead_of_time TARGET MODELS` compiles kernels with no GPU.

Real executors start and run steps, with each launch replaced by a compile for the target. So the
kernels get the arguments and alignments of a real server. Prints what was compiled, as JSON.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ferrule.backends.torch.batch import Assignments
from ferrule.backends.torch.cache import Entries, Scoring
from ferrule.backends.torch.kernels import (
    attention,
    compression,
    experts,
    linear_attention,
    product,
    recurrence,
    rowwise,
    sparse_attention,
    streams,
)
from ferrule.backends.torch.states import LayerStates
from ferrule.backends.torch.weights import Stack, upload
from ferrule.program.rules import Mask, Routing
from ferrule.runner import model
from ferrule.weights.forms import Matrix
from tests.backends.torch.rig import Scene, integers, normal, random_matrix
from tests.backends.torch.traffic import request
from tests.support.activations import ACTIVATIONS
from tests.support.blocks import random_blocks
from tests.support.driver import Driver

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 20000,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
AWKWARD = {"vocab_size": 401, "hidden_size": 90, "head_dim": 26, "attention_bias": True}
INVARIANT = {"enable_deterministic_inference": True}
# DeepSeek-V3's heads, latents and routing, in one narrow layer.
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 256,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 256,
    "n_routed_experts": 256,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 0,
}
EXPERTS = {"num_local_experts": 8, "num_hidden_layers": 2, "intermediate_size_mlp": 512}
LLAMA4 = EXPERTS | {"architectures": ["Llama4ForCausalLM"], "no_rope_layer_interval": 2}
SINKS = {"architectures": ["GptOssForCausalLM"], "num_local_experts": 8, "head_dim": 512}
SPARSE = {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 256}
BLOCK_SPARSE = {
    "architectures": ["MiniMaxM3ForCausalLM"],
    "layer_types": ["indexed_attention"],
    "mlp_layer_types": ["dense"],
    "dense_intermediate_size": 512,
    "index_n_heads": 2,
}
COMPRESSED = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "q_lora_rank": 256,
    "o_lora_rank": 128,
    "index_topk": 64,
    "n_routed_experts": 8,
    "moe_intermediate_size": 256,
    "intermediate_size": None,
}
LFM2 = {"architectures": ["Lfm2ForCausalLM"], "layer_types": ["conv"], "conv_bias": True}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
MODELS = [
    (DEEPSEEK, {"dtype": "bfloat16", **FP8}),
    ({}, {"dtype": "bfloat16"}),
    (DEEPSEEK, {"dtype": "bfloat16", **INVARIANT}),
    (DEEPSEEK | SPARSE, {"dtype": "bfloat16", **FP8}),
    (COMPRESSED, {"dtype": "bfloat16", **FP8}),
    (BLOCK_SPARSE, {"dtype": "float32"}),
    ({}, {"dtype": "float16", "quantization": "int4", "enable_lora": True}),
    ({"head_dim": 256, "hidden_act": "gelu_pytorch_tanh"}, {"dtype": "bfloat16", **INVARIANT}),
    (AWKWARD, {"dtype": "float32", **INVARIANT}),
    ({}, {"dtype": "float32"}),
    ({"head_dim": 64}, {"dtype": "float16"}),
    (LLAMA4, {"dtype": "bfloat16"}),
    (SINKS, {"dtype": "bfloat16"}),
    (LFM2, {"dtype": "bfloat16", "speculative_algorithm": "NGRAM", "speculative_num_steps": 2}),
]


def compile_only(name):
    """Returns the kernels that launches have compiled, by hash."""
    amd = name.startswith("gfx")
    target = GPUTarget("hip", name, 64) if amd else GPUTarget("cuda", int(name[3:]), 32)
    torch.version.hip = "7.0" if amd else None
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    kernels = {}

    def launcher(function, grid):
        def launch(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            kernels[kernel.hash] = kernel

        return launch

    triton.JITFunction.__getitem__ = launcher
    return kernels


def compile_variants(x):
    """What only some families ask of the kernels."""
    gain, faults = normal(256), integers([0] * 64)
    for activation in ACTIVATIONS:
        rowwise.gate(x[:, :128], x, activation)
    product.product(x[:1], x[:1], Stack(256, x.new_zeros(1, 256, 256)), activation="relu2")
    rowwise.norm(x, x, None, 1.0, gain, 0.1, faults, 64, gain, centered=True)
    rowwise.norm(x, x, None, 1.0, gain, 0.1, faults, mean_square=normal(64, 1))
    assignments = Assignments.allocate(128, 8, x.device)
    experts.route(assignments, normal(64, 8), None, Routing(2), faults, gain[:8])


def launch_pooling(x, with_variants):
    """None of the models is an encoder."""
    scene = Scene([(0, 1, []), (0, 70, [])], 2, 2, (72, 72), torch.bfloat16)
    batch = replace(scene.batch, logits_indices=integers([0]))
    rowwise.pool_rows(normal(1, 256), x, False, batch)
    if with_variants:
        rowwise.pool_rows(normal(1, 256), x, True, batch)
        scene.attend(attention.attend, window=9, bidirectional=True)


def launch_sparse_attention():
    """The first model has no indexer."""
    scene = Scene([(0, 1, [])], 4, 1, (32, 32), torch.bfloat16, latent=True)
    op, chosen = SimpleNamespace(block=1, local_blocks=0, skips_first=False), integers([[[0] * 16]])
    q, state = scene.q, (scene.layer, scene.batch)
    sparse_attention.choose(chosen, q, q[:, :, 0], op, normal(1, 1, 32), *state)
    sparse_attention.attend_chosen(q, q, chosen, 1, 1.0, *state)


def launch_linear_attention():
    """Nor has it Mamba-2 or the delta rule. These are four heads of their published sizes."""
    keys, gates, rates = normal(1, 256, dtype=torch.bfloat16), normal(1, 4), normal(4)
    for value_dim, beta, skip in ((64, None, rates), (128, gates, None)):
        v, pool = normal(1, 4 * value_dim, dtype=torch.bfloat16), normal(2, 1, 4 * value_dim * 128)
        states = LayerStates(pool, 1, integers([0, 0]), integers([0] * 5))
        operands = v, keys, keys, v, gates, beta, rates, rates, skip
        linear_attention.linear_attention(*operands, 128, states)


def launch_compression():
    """Nor has it compressed entries or several streams."""
    scene = Scene([(0, 1, [])], 4, 1, (32, 32), torch.bfloat16, latent=True)
    q, x, layer = scene.q, scene.q[:, 0], scene.layer
    states = LayerStates(normal(2, 5, 32), 1, integers([0, 0]), integers([0] * 5))
    compression.compress(x, x, x, normal(4, 32), states)
    compression.store_entry(Entries(x, layer, 4), x, normal(1, 8), scene.batch)
    scoring = Scoring(1.0, Mask("window", 8), sinks=normal(4))
    compression.attend_compressed(q, q, scoring, layer, None, None, scene.batch)
    op = SimpleNamespace(x=SimpleNamespace(heads=4), iterations=0, eps=0.1, norm_eps=0.1)
    streams.stream_weights(normal(1, 4), x, normal(1, 4), normal(1), normal(4), op)
    streams.mix_streams(q[:, :1], q, normal(1, 4), None, None)


def main(target, count):
    kernels, late, open_device = compile_only(target), [], model.open_device

    def as_gpu(*arguments):
        device, hardware = open_device(*arguments)
        device.hardware = replace(hardware, on_gpu=True)
        return device, device.hardware

    model.open_device = as_gpu
    limits = {"max_total_tokens": 512, "cuda_graph_max_bs": 4, "chunked_prefill_size": 512}
    limits["max_running_requests"] = 32
    for config, options in MODELS[:count]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA | config))
            options |= {"executor": "torch", "device": "cpu", "load_format": "dummy", **limits}
            with Driver(Path(folder), **options) as driver:
                at_start = set(kernels)
                driver.run(*(request(i, 1 + 5 * i, new_tokens=1 + i) for i in range(17)))
                late += [kernels[key].name for key in kernels.keys() - at_start]

    x = normal(64, 256, dtype=torch.bfloat16)
    rowwise.gate(x[:, :128], x, "silu")
    rowwise.multiply(x, x[:, :2], x, "sigmoid", 1.0)
    rowwise.sum_squares(normal(64, 2), x, 1, 1.0)
    states = LayerStates(normal(2, 3, 256), 1, integers([0, 0]), integers([0] * 5))
    recurrence.short_conv(x, x, normal(4, 256), None, True, states)
    if count > 1:
        compile_variants(x)
    launch_pooling(x, count > 1)
    rowwise.to_fp8(x.byte(), normal(2, 64).T, x)
    launch_sparse_attention()
    launch_linear_attention()
    launch_compression()
    for form in ["e2m1", "int4, zeros and order"] if count > 1 else []:
        weight = upload([random_matrix(form, 1024, 256, seed=1)], 1, x.dtype, x.device)
        for rows in (1, 64):
            product.product(normal(rows, 1024, dtype=x.dtype), x[:rows], weight)

    mixes = [["Q4_K", "Q6_K"], ["Q5_0", "Q8_0"], ["Q2_K", "Q3_K"]]
    for names in mixes if count > 1 else []:
        parts = [random_blocks(name, 512, 256) for name in names]
        weight = upload([Matrix(parts)], 1, x.dtype, x.device)
        for rows in (1, 64):
            product.product(normal(rows, 1024, dtype=x.dtype), x[:rows], weight)

    compiled = [
        {"name": k.name, "shared_bytes": k.metadata.shared, "binary_bytes": len(k.kernel)}
        for k in kernels.values()
    ]
    print(json.dumps({"compiled": compiled, "after_the_start": late}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
