"""For each architecture of llama.cpp that we serve: its family, and what the converter changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError
from ferrule.weights.gguf.model import GgufModel

Json = dict[str, Any]
# By GGUF's name for a module or a tensor, ours. `{}` is the number of an expert in a stack, and
# several names share the rows equally.
Modules = dict[str, str | tuple[str, ...]]

OUTER_MODULES: Modules = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}


def _experts(block: str, router: str, *names: str) -> Modules:
    names = names or ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (f"{block}.experts.{{}}.{name}" for name in names)
    return {
        "ffn_gate_inp": f"{block}.{router}",
        "ffn_gate_exps": gate,
        "ffn_up_exps": up,
        "ffn_gate_up_exps": (gate, up),
        "ffn_down_exps": down,
    }


LAYER_MODULES: Modules = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    **_experts("mlp", "gate"),
}
# By a key after the architecture's name, config.json's. None is a key that repeats another.
Names = dict[str, str | None]
CONFIG_KEYS: Names = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "vocab_size": None,
}


@dataclass(frozen=True)
class Architecture:
    family: str
    modules: Modules = field(default_factory=dict)  # of a layer, where LAYER_MODULES will not do
    keys: Names = field(default_factory=dict)  # likewise for CONFIG_KEYS
    # Adds to the config what llama.cpp's code knows and the file does not say.
    complete: Callable[[Json], None] = lambda _: None
    paired_rope: bool = False  # the rows of q and k were reordered, to rotate as neighbours
    norm_offset: float = 0.0  # was added to the gain of each norm


def _llama(config: Json) -> None:
    """Mistral has this architecture too, and its files do not mention its window."""
    if config.get("num_local_experts"):
        config["architectures"] = ["MixtralForCausalLM"]


def _qwen2(config: Json) -> None:
    config.pop("attention_bias", None)  # Its q, k and v always have one.


def _qwen3_moe(config: Json) -> None:
    config["norm_topk_prob"] = True


def _gemma3(config: Json) -> None:
    is_27b = config["num_hidden_layers"] == 62
    per_head = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = per_head if is_27b else config["head_dim"]
    config["dtype"] = "bfloat16"  # Its activations overflow float16.
    config.setdefault("sliding_window", 0)


def _granite(config: Json) -> None:
    config.setdefault("attention_multiplier", config["head_dim"] ** -0.5)


_GRANITE_KEYS: Names = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SANDWICH_NORMS: Modules = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

ARCHITECTURES = {
    "llama": Architecture(
        "LlamaForCausalLM",
        _experts("block_sparse_moe", "gate", "w1", "w3", "w2"),
        complete=_llama,
        paired_rope=True,
    ),
    "smollm3": Architecture(
        "SmolLM3ForCausalLM", keys={"attention.rope_pattern": "no_rope_layers"}, paired_rope=True
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", complete=_qwen2),
    "qwen3": Architecture("Qwen3ForCausalLM"),
    "qwen3moe": Architecture("Qwen3MoeForCausalLM", complete=_qwen3_moe),
    "gemma3": Architecture(
        "Gemma3ForCausalLM",
        _SANDWICH_NORMS,
        {"rope.freq_base_swa": "rope_local_base_freq"},
        _gemma3,
        norm_offset=1.0,
    ),
    "granite": Architecture("GraniteForCausalLM", {}, _GRANITE_KEYS, _granite, paired_rope=True),
    "granitemoe": Architecture(
        "GraniteMoeForCausalLM",
        _experts("block_sparse_moe", "router.layer"),
        _GRANITE_KEYS,
        _granite,
        paired_rope=True,
    ),
}


def architecture_of(model: GgufModel) -> tuple[str, Architecture]:
    if (kind := model.get("general.type", "model")) != "model":
        raise StartError(f"{model.path} is no model: its general.type is {quoted(kind)}.")
    if (name := model.get("general.architecture", "")) not in ARCHITECTURES:
        raise StartError(
            f"{model.path} has the GGUF architecture {quoted(name)}, which is not one of "
            f"{', '.join(ARCHITECTURES)}."
        )
    return name, ARCHITECTURES[name]
