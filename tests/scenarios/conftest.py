"""Small checkpoints with the architectures and formats of the models in the five outages."""

import pytest

from tests.support.checkpoints import with_tokenizer
from tests.support.families import FAMILIES
from tests.support.formats import write_quantized


@pytest.fixture(scope="session")
def deepseek(smollm, tmp_path_factory):
    """DeepSeek-V3 in block FP8, with its vocabulary's size."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 129280}
    config = FAMILIES["deepseek_v3"].config | sizes | {"max_position_embeddings": 2048}
    folder, _ = write_quantized(tmp_path_factory.mktemp("v3"), "fp8-block", "deepseek_v3", **config)
    return with_tokenizer(folder, smollm)
