"""From a model's folder to an executor that is ready for steps."""

import logging
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu.executor import CpuExecutor
from ferrule.backends.executor import Executor
from ferrule.core.errors import StartError
from ferrule.core.settings import Settings
from ferrule.core.system import free_memory_bytes
from ferrule.models import build_program
from ferrule.planning.planner import MIB, Hardware, make_plan
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config

logger = logging.getLogger("ferrule")


def load_executor(
    settings: Settings, folder: Path, tokenizer_size: int | None, heartbeat: NDArray[np.uint64]
) -> Executor:
    """Raises StartError. `heartbeat` counts up with each weight loaded and each op run."""
    began = time.monotonic()
    config = read_config(folder, settings.json_model_override_args)
    program = build_program(config, None if settings.dtype == "auto" else settings.dtype)
    plan = make_plan(program, settings, Hardware(free_memory_bytes()), tokenizer_size)
    checkpoint = Checkpoint(folder, program)
    try:
        executor = CpuExecutor(program, checkpoint, plan, settings, heartbeat)
    except MemoryError:
        raise StartError(
            "Too little memory: the system refused to map the weights and the KV pool; "
            "lower --max-total-tokens, or raise `ulimit -v`."
        ) from None
    logger.info(
        "Loaded %.0f MiB of weights in %.1f s. The KV pool holds %d tokens (set by %s), "
        "and a request %d (set by %s).",
        plan.memory_bytes["weights"] / MIB,
        time.monotonic() - began,
        plan.pages * plan.kv.page_size,
        plan.set_by["pages"],
        plan.context_length,
        plan.set_by["context_length"],
    )
    return executor
