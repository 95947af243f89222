"""MiMo-7B: Qwen2, with a multi-token prediction layer."""

from ferrule.models import qwen
from ferrule.models.config import Config, Family, MtpLayer
from ferrule.models.llama import attention, gated_mlp
from ferrule.models.rope import read_rope, rope_keys
from ferrule.program.builder import Builder, Residual
from ferrule.program.splits import Replicated
from ferrule.program.values import Value

MTP_KEY = "num_nextn_predict_layers"


def mimo(b: Builder, c: Config) -> None:
    b.ignore("model.mtp_layers")
    qwen.qwen(b, c, 2)


def mtp(b: Builder, c: Config, embedding: Residual, hidden: Residual) -> Value:
    """Unlike DeepSeek's, it puts the hidden state before the embedding."""
    b, rope = b.at("model.mtp_layers.0"), read_rope(c, rope_keys(c), c.head_dim)
    inputs = b.join(b.norm("hidden_layernorm", hidden), b.norm("token_layernorm", embedding))
    x = Residual(b.linear("input_proj", inputs, c.hidden, Replicated()))
    x += attention(b.at("self_attn"), c, b.norm("input_layernorm", x), rope, qkv_bias=True)
    x += gated_mlp(b.at("mlp"), c, b.norm("post_attention_layernorm", x))
    return b.norm("final_layernorm", x)


MIMO = Family(
    mimo, qwen.DEFAULTS, inert={**qwen.QWEN2.inert, MTP_KEY: None}, mtp=MtpLayer(mtp, (MTP_KEY,))
)
