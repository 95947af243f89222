"""The kinds of model that the matrix deploys."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kind:
    family: str  # in tests/support/families
    changes: dict = field(default_factory=dict)  # to its config
    experts: bool = False
    nextn: bool = False  # whether `write_draft` can make its prediction layer
    lacks: tuple = ()  # (feature, choice) pairs that do not apply to it
    # "module:function", which takes (folder, family, **changes) and returns the path to serve.
    # The folder already holds a tokenizer. By default, experts are clearly routed.
    writer: str = ""
    placeholder: int | None = None  # if set, prompts hold a picture, which this token stands for


ROUTED = "tests.support.families.sinks_and_chunks:write_clearly_routed"
TOWER = "tests.support.towers:write_tower"
# A window is so short that every long prompt leaves a page behind.
KINDS = {
    "dense": Kind("qwen3"),
    "MoE": Kind("mixtral", experts=True),
    "MLA": Kind("deepseek_v3", {"n_group": 1, "topk_group": 1}, experts=True, nextn=True),
    "norms across heads": Kind("minimax_m2", experts=True),
    "sinks": Kind("gpt_oss", {"sliding_window": 12}, experts=True, writer=ROUTED),
    "chunked": Kind("llama4_scout", {"attention_chunk_size": 12}, experts=True, writer=ROUTED),
    "sparse": Kind("glm_moe_dsa", {"index_topk": 8}, experts=True, nextn=True),
    "block sparse": Kind("minimax_m3", {"index_block_size": 4, "mlp_layer_types": ["dense"] * 3}),
    "compressed": Kind("deepseek_v4", {"index_topk": 4}, experts=True),
    "window": Kind("gemma3", {"sliding_window": 12}),
    "shared KV": Kind("gemma4_small", {"sliding_window": 12, "vocab_size_per_layer_input": 49152}),
    "KV heads by layer": Kind(
        "gemma4_moe",
        {"sliding_window": 12},
        experts=True,
        writer="tests.support.families:write_family",
    ),
    "hybrid": Kind("lfm2"),
    "delta rule": Kind("qwen3_5", nextn=True),
    "Mamba": Kind(
        "nemotron_3_latent",
        {"n_routed_experts": 4, "num_experts_per_tok": 4},  # so that rounding changes no choice
        experts=True,
        nextn=True,
        writer="tests.support.families:write_family",
    ),
    "pictures with three positions": Kind("qwen3_5", nextn=True, writer=TOWER, placeholder=300),
    "pictures seen whole": Kind("gemma3", {"sliding_window": 28}, writer=TOWER, placeholder=301),
    "GGUF": Kind(
        "llama",
        lacks=(("weights", "FP8"), ("weights", "FP4")),
        writer="tests.support.gguf_files:write_for_matrix",
    ),
}
# Models that give a vector in place of tokens, by their names in tests/support/pooling.py.
POOLING_KINDS = {
    "encoder": "bert",
    "two-sided window": "modernbert classifier",
    "decoder that pools": "qwen3",
}
