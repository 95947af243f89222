"""A damaged file of a model is read, or refused in one line."""

import json
import math

import numpy as np
from safetensors.numpy import save

from ferrule.models import build_program, drafts
from ferrule.weights.config import read_config
from ferrule.weights.schemes import SIDE_FILES, read_scheme
from ferrule.weights.sizes import weight_bytes
from ferrule.weights.tensors import list_tensors
from ferrule.weights.token_map import read_token_map, write_token_map
from tests.support.checkpoints import write_llama
from tests.weights.fuzz import damaged_bytes, damaged_json, fuzz
from tests.weights.rig import all_parts, open_checkpoint

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
YARN = SCALED | {"type": "yarn", "beta_fast": 8, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "LlamaForCausalLM": {"rope_scaling": LLAMA3, "head_dim": 8, "rms_norm_eps": 1e-5},
    "MixtralForCausalLM": EXPERTS | {"num_local_experts": 4, "sliding_window": 8},
    "Qwen2ForCausalLM": {"rope_parameters": YARN, "layer_types": ["full_attention"]},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 4, "mlp_only_layers": [1]},
    "Gemma3ForCausalLM": {"text_config": {"query_pre_attn_scalar": 8, "rope_local_base_freq": 9}},
    "GraniteForCausalLM": {"logits_scaling": 2, "residual_multiplier": 0.5, "hidden_act": "silu"},
    "DeepseekV3ForCausalLM": EXPERTS
    | {"rope_scaling": YARN, "first_k_dense_replace": 0, "qk_rope_head_dim": 8}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1},
}
GROUP = {"targets": ["Linear", "re:.*mlp"], "weights": {"num_bits": 4, "group_size": 16}}
BLOCKS = {"type": "float", "strategy": "block", "block_structure": "128x128"}
SCHEMES = [
    {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["lm_head"]},
    {"quant_method": "awq", "bits": 4, "version": "gemm", "modules_to_not_convert": ["gate"]},
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"+:.*mlp": {"bits": 8}}},
    {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.o_*"]},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}},
    {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*head"]}
    | {"config_groups": {"g": GROUP}, "sparsity_config": {"format": "dense"}},
    {"quant_method": "compressed-tensors", "format": "float-quantized"}
    | {"config_groups": {"g": GROUP | {"weights": BLOCKS}}},
]


def config_of(name):
    return SIZES | CONFIGS[name] | {"architectures": [name]}


def with_damaged_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.1:
        return damaged_bytes(rng, data[:end]) + data[end:]
    header = damaged_json(rng, json.loads(data[8:end]))
    return len(header).to_bytes(8, "little") + header + data[end:]


def test_a_config(tmp_path):
    def case(rng):
        clean = config_of(rng.choice(list(CONFIGS)))
        files = [damaged_json(rng, clean), b"{}"]
        if rng.random() < 0.2:
            files = [json.dumps(clean).encode(), files[0]]
        (tmp_path / "config.json").write_bytes(files[0])
        program = build_program(read_config(tmp_path, files[1].decode(errors="replace")))
        assert 0 < program.context_length <= 2**24
        assert all(math.isfinite(op.scale) for op in program.attentions)
        assert weight_bytes(program, read_scheme(tmp_path, {})) > 0

    fuzz(case, 150)


def test_a_drafts_config(tmp_path):
    llama, deepseek = map(config_of, ("LlamaForCausalLM", "DeepseekV3ForCausalLM"))
    target = build_program(llama | {"num_hidden_layers": 4})
    taps = {"draft_vocab_size": 8, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2]}}

    def case(rng):
        (tmp_path / "config.json").write_bytes(
            damaged_json(rng, rng.choice([llama | taps, deepseek]))
        )
        config = read_config(tmp_path)
        if drafts.mtp_layer(config):
            drafts.nextn(target, config)
        else:
            rng.choice([drafts.eagle, drafts.eagle3])(target, config, True)

    fuzz(case, 50)


def test_quantization_settings(tmp_path):
    program = build_program(config_of("MixtralForCausalLM"))

    def case(rng):
        name, settings = rng.choice(["config.json", *SIDE_FILES]), rng.choice(SCHEMES)
        for old in tmp_path.iterdir():
            old.unlink()
        (tmp_path / "config.json").write_text("{}")
        clean = {"quantization_config": settings} if name == "config.json" else settings
        (tmp_path / name).write_bytes(damaged_json(rng, clean))
        assert weight_bytes(program, read_scheme(tmp_path, read_config(tmp_path))) > 0

    fuzz(case, 150)


def test_a_safetensors_header_and_index(tmp_path):
    shard = save({"a": np.ones((2, 1), np.float32), "empty": np.ones(0, np.int64)}, {"a": "b"})
    (tmp_path / "b.safetensors").write_bytes(save({"b": np.ones(3, np.uint8)}))
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}

    def case(rng):
        if rng.random() < 0.7:
            files = with_damaged_header(rng, shard), json.dumps(index).encode()
        else:
            files = shard, damaged_json(rng, index)
        (tmp_path / "a.safetensors").write_bytes(files[0])
        (tmp_path / "model.safetensors.index.json").write_bytes(files[1])
        for stored in list_tensors(tmp_path).values():
            assert stored.read().copy().shape == stored.shape

    fuzz(case, 150)


def test_a_whole_checkpoint(tmp_path):
    path = write_llama(tmp_path, **SIZES) / "model.safetensors"
    clean = path.read_bytes()

    def case(rng):
        path.write_bytes(rng.choice([with_damaged_header, damaged_bytes])(rng, clean))
        program, checkpoint = open_checkpoint(tmp_path, rng.choice(["auto", "fp8", "int4"]))
        assert all_parts(program, checkpoint)

    fuzz(case, 40)


def test_a_token_map(tmp_path):
    ids, path = [11, 3, 256, 0, 65_536], tmp_path / "map"
    write_token_map(path, ids, tmp_path)
    files = [path.read_bytes(), *("11, 3\r\n256".encode(e) for e in ("utf-8", "utf-16"))]

    def case(rng):
        if rng.random() < 0.3:
            path.write_bytes(damaged_json(rng, rng.choice([ids, {"d2t": ids}])))
        else:
            path.write_bytes(damaged_bytes(rng, rng.choices(files, [4, 1, 1])[0]))
        found = read_token_map(str(path), 70_000, tmp_path)
        assert found == tuple(sorted({i for i in found if type(i) is int and 0 <= i < 70_000}))

    fuzz(case, 150)
