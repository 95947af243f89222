"""Model families: one file each, which describes the network to a Builder."""

from collections.abc import Callable
from typing import Any

from ferrule.core.builder import Builder
from ferrule.core.errors import StartError
from ferrule.core.program import Dtype, Program
from ferrule.models.config import Config
from ferrule.models.llama import llama
from ferrule.models.rope import context_length, rope_keys

FAMILIES: dict[str, Callable[[Builder, Config], None]] = {
    "LlamaForCausalLM": llama,
}


def build_program(raw_config: dict[str, Any], dtype: Dtype | None = None) -> Program:
    names = raw_config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name not in FAMILIES:
        found = f"The architecture {name!r:.80} is" if name else "config.json names no architecture"
        raise StartError(f"{found} {'not one of' if name else 'among'} {', '.join(FAMILIES)}.")
    config = Config(raw_config)
    builder = Builder(config.eps)
    FAMILIES[name](builder, config)
    return builder.finish(context_length(config, rope_keys(config)), dtype or config.dtype)
