"""Writes GGUF files with the `gguf` package, whose own table names the tensors."""

import json
import re
import shutil

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import write_llama

Type = gguf.GGMLQuantizationType
# By transformers' model type.
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"gemma3_text": "gemma3", "gpt_oss": "gpt-oss", "gemma4_text": "gemma4"}
ARCHITECTURES |= {"olmo3": "olmo2", "lfm2_moe": "lfm2moe", "llama4_text": "llama4"}
PAIRED = ("llama", "smollm3", "granite", "granitemoe")
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "vocab_size": "vocab_size",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "top_k_experts": "expert_used_count",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "conv_L_cache": "shortconv.l_cache",
    "num_dense_layers": "leading_dense_block_count",
}
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
# The converter's own names for what the package's table lacks.
UNMAPPED = {
    ".router.scale.weight": ".ffn_gate_inp.scale",
    ".router.per_expert_scale.weight": ".ffn_down_exps.scale",
    ".feed_forward.expert_bias.weight": ".exp_probs_b.bias",
}
# The package cannot make these, so their blocks are random. Each has the places of its float16
# scales, with factors that give values of deviation 1 and mean 0.
RANDOM_BLOCKS = {
    "Q4_K": {0: 1 / 260, 2: 7.5 / 260},
    "Q5_K": {0: 1 / 530, 2: 15.5 / 530},
    "Q6_K": {208: 1 / 1370},
    "IQ4_NL": {0: 1 / 70},
}


def write_gguf(
    path, folder, kind="BF16", twin=None, metadata=None, edit=None, name=None, **options
):
    """Converts a checkpoint, and gives the first file. `kind` may be a function of a tensor's name.

    The folder `twin` gets the checkpoint with the values that the file stands for. `edit` may
    change the tensors, `name` is another architecture's, and the options are GGUFWriter's.
    """
    config = json.loads((folder / "config.json").read_text())
    name = name or ARCHITECTURES.get(config["model_type"], config["model_type"])
    stored = {k: v.astype(np.float32) for k, v in load_file(folder / "model.safetensors").items()}
    rng, tensors = np.random.default_rng(0), {}
    for key, values in stored.items():
        if name == "gemma3" and key.endswith("norm.weight"):
            tensors[key] = values + 1, Type.F32
        elif key.endswith("conv.conv.weight"):
            tensors[key] = values[:, 0], Type.F32
        elif values.ndim == 1 or re.search(r"\.gate\.|router|bias", key):
            tensors[key] = values, Type.F32
        else:
            own = Type[kind(key) if callable(kind) else kind]
            turned = name in ("gpt-oss", "llama4") and values.ndim == 3
            data = _encode(values.swapaxes(1, 2) if turned else values, own, rng)
            values = gguf.dequantize(data, own)
            tensors[key], stored[key] = (data, own), values.swapaxes(1, 2) if turned else values
    if twin:
        shutil.copytree(folder, twin)
        stored = {key: np.ascontiguousarray(values) for key, values in stored.items()}
        save_file(stored, twin / "model.safetensors", {"format": "pt"})
    tensors = _renamed(name, config, _rearranged(name, config, tensors))
    own = {f"{name}.{key}": value for key, value in _metadata(config, tensors).items()}
    if edit:
        edit(tensors)
    own |= tokenizer_metadata(folder) | (metadata or {})
    return write_raw(path, name, own, tensors, **options)


def write_raw(path, architecture, metadata, tensors=None, **options):
    """A key whose value is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (data, kind) in (tensors or {}).items():
        writer.add_tensor(key, np.ascontiguousarray(data), raw_dtype=kind)
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def tokenizer_metadata(folder, pre="smollm"):
    """Of a byte-level tokenizer.json, if the folder has one."""
    if not (folder / "tokenizer.json").exists():
        return {}
    described = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    texts, merges = sorted(ids, key=ids.get), described["model"]["merges"]
    own = {
        "model": "gpt2",
        "pre": pre,
        "tokens": texts,
        "token_type": [1 if t not in added else 3 if added[t]["special"] else 4 for t in texts],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        **{f"{role}_token_id": ids.get(config.get(f"{role}_token")) for role in ("bos", "eos")},
    }
    template = {"tokenizer.chat_template": config.get("chat_template")}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | template


def write_for_matrix(folder, _family, **changes):
    """Its types differ within a fused product, as in a Q4_K_M file."""
    source = write_llama(folder, **changes, hidden_size=128, intermediate_size=256)
    kinds = {"v_proj": "Q8_0", "down_proj": "Q6_K", "embed_tokens": "Q8_0", "q_proj": "Q5_0"}
    return write_gguf(folder / "model.gguf", source, lambda k: kinds.get(k.split(".")[-2], "Q4_0"))


def _encode(values, kind, rng):
    if kind == Type.BF16:
        return np.ascontiguousarray(values.astype(ml_dtypes.bfloat16)).view(np.uint8)
    if kind.name not in RANDOM_BLOCKS:
        return gguf.quantize(np.ascontiguousarray(values), kind)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(values.size // size, block_bytes), dtype=np.uint8)
    for at, factor in RANDOM_BLOCKS[kind.name].items():
        blocks[:, at : at + 2] = np.array([factor * values.std()], np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def _rearranged(name, config, tensors):
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    result, stacks = {}, {}
    for key, (data, kind) in tensors.items():
        if name in PAIRED and (part := re.search(r"\.([qk])_proj", key)):
            halves = np.arange(len(data)).reshape(heads[part[1]], 2, -1)
            result[key] = data[halves.transpose(0, 2, 1).ravel()], kind
        elif expert := re.fullmatch(r"model\.(layers\.\d+)\..*experts\.(\d+)\.(.*)", key):
            layer, number, rest = expert.groups()
            block = "{}.feed_forward" if rest.startswith("w") else "model.{}.mlp"
            stacks.setdefault(f"{block.format(layer)}.experts.{rest}", {})[int(number)] = data, kind
        elif fused := re.match(r"(.*\.\d+)\.\w+\.(input_linear|experts.gate_up_proj)", key):
            word = "bias" if key.endswith("bias") else "weight"
            parts = (data[:, 0::2], data[:, 1::2]) if name == "gpt-oss" else np.split(data, 2, 1)
            for module, part in zip(("gate", "up"), parts, strict=True):
                result[f"{fused[1]}.mlp.experts.{module}_proj.{word}"] = part, kind
        else:
            key = key.replace("_proj_bias", "_proj.bias")
            result[key if key.endswith((".weight", ".bias")) else f"{key}.weight"] = data, kind
    for key, experts in stacks.items():
        result[key] = np.stack([experts[n][0] for n in sorted(experts)]), experts[0][1]
    return result


def _renamed(name, config, tensors):
    (architecture,) = (a for a, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])

    def rename(key):
        ends = (
            f"blk.{key.split('.')[2]}{new}" for old, new in UNMAPPED.items() if key.endswith(old)
        )
        found = next(ends, None) or names.get_name(key, (".weight", ".bias"))
        assert found, key
        return found

    return {rename(key): value for key, value in tensors.items()}


def _metadata(config, tensors):
    """Some ropes go into the tensors."""
    own = {name: config[key] for key, name in KEYS.items() if config.get(key) is not None}
    rope = config.get("rope_parameters", {})
    types = config.get("layer_types", [])
    if "conv" in types:
        own["attention.head_count_kv"] = [
            own["attention.head_count_kv"] * (t != "conv") for t in types
        ]
    if config["model_type"] == "llama4_text":
        own["expert_feed_forward_length"] = config["intermediate_size"]
        own["feed_forward_length"] = config["intermediate_size_mlp"]
        own["interleave_moe_layer_step"] = config["interleave_moe_layer_step"]
    if config["model_type"] == "gemma4_text":
        own |= _gemma4_metadata(config, own, tensors)
    if rope.get("rope_type") == "longrope":
        for length in ("short", "long"):
            factors = np.array(rope[f"{length}_factor"], np.float32)
            tensors[f"rope_factors_{length}.weight"] = factors, Type.F32
        own["rope.dimension_count"] = 2 * len(factors)
        own["rope.scaling.original_context_length"] = config["original_max_position_embeddings"]
    if "full_attention" in rope:
        own["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if rope.get("rope_type") in ("linear", "yarn"):
        return own | {name: rope[key] for key, name in ROPE_KEYS.items() if key in rope}
    if rope.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config), Type.F32
    return own | ({"rope.freq_base": rope["rope_theta"]} if rope else {})


def _gemma4_metadata(config, own, tensors):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    wide = next(iter(config["per_layer_config"].values()))
    heads = own["attention.head_count_kv"]
    turning = np.arange(wide["head_dim"] // 2) < wide["head_dim"] // 8
    tensors["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32), Type.F32
    return {
        "attention.sliding_window_pattern": slides,
        "attention.key_length": wide["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            heads if local else wide.get("num_key_value_heads", heads) for local in slides
        ],
        "feed_forward_length": [
            len(tensors[f"blk.{index}.ffn_up.weight"][0]) for index in range(len(slides))
        ],
    }


def _llama3_divisors(config):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config), "cpu")
    plain = config["rope_parameters"]["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return (plain / scaled.numpy()).astype(np.float32)
