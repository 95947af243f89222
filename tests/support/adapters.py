"""Writes random LoRA adapters as PEFT saves them, without torch."""

import json

import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save_file

from ferrule.config.settings import Settings
from ferrule.program.lora import adapted_weights
from ferrule.protocol.controls import Conclude, LoadAdapter, Prepare
from ferrule.runner.files import ModelPrograms
from ferrule.weights.adapters import adapter_digest


def write_adapter(folder, model, seed=0, rank=4, targets=("all",), size=0.3, spared=0):
    """For all of the model's linears that take one. Its terms are `size` times their inputs.

    It leaves the first `spared` outputs of each alone.
    """
    rng, tensors = np.random.default_rng(seed), {}
    settings = Settings(model_path=str(model), speculative_algorithm="NONE")
    program = ModelPrograms(settings, model, native=True, has_weights=lambda _: False).target
    for weight in adapted_weights(program, targets):
        for part in weight.parts:
            a = rng.standard_normal((rank, weight.columns)) / weight.columns**0.5
            b = rng.standard_normal((part.module_rows, rank)) * size / 2 / rank**0.5
            b[:spared] = 0
            for side, values in (("A", a), ("B", b)):
                name = f"base_model.model.{part.module}.lora_{side}.weight"
                tensors[name] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def load_adapter(driver, adapter, folder):
    """`adapter` is then the id that `with_adapter` takes."""
    load = LoadAdapter(adapter, str(folder), adapter_digest(folder))
    driver.executor.control(Prepare(load)).result()
    driver.executor.control(Conclude(commit=True)).result()


def with_adapter(request, adapter):
    return replace(request, cache_key=replace(request.cache_key, adapter=adapter))
