"""From a model's folder to an executor that is ready for steps."""

import logging
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ferrule.backends.background import Background
from ferrule.core.errors import StartError
from ferrule.core.executor import Executor, Runner
from ferrule.core.flags import dashed
from ferrule.core.plan import Plan
from ferrule.core.program import Program
from ferrule.core.settings import FLAGS, Settings, asks_for_deepgemm
from ferrule.core.sglang_flags import DEEPGEMM_VARIABLE
from ferrule.core.system import free_memory_bytes, has_gpu
from ferrule.models import build_program
from ferrule.models.drafts import keeping_states
from ferrule.planning.planner import MIB, Hardware, draft_plan, make_plan
from ferrule.speculation.drafts import open_draft, read_draft
from ferrule.speculation.model import ModelDrafter
from ferrule.speculation.ngram import NgramDrafter
from ferrule.speculation.speculator import Speculator
from ferrule.speculation.tree import Drafter
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.dummy import DummyCheckpoint
from ferrule.weights.schemes import read_scheme

if TYPE_CHECKING:
    from ferrule.backends.torch.device import Cpu

logger = logging.getLogger("ferrule")

INSTALL = "run pip install '.[cuda]' in Ferrule's checkout"


def load_executor(
    settings: Settings, folder: Path, tokenizer_size: int | None, heartbeat: NDArray[np.uint64]
) -> Executor:
    """Raises StartError. `heartbeat` counts up with each weight loaded and each op run."""
    target, drafter = _load(settings, folder, tokenizer_size, heartbeat, keep_states=False)
    if drafter:
        return Background(Speculator(target, drafter), target.enter_thread)
    return Background(target, target.enter_thread) if target.waits else target


def load_runner(
    settings: Settings,
    folder: Path,
    tokenizer_size: int | None,
    heartbeat: NDArray[np.uint64],
    keep_states: bool = False,
) -> Runner:
    """The model alone, for a caller that makes its own steps and waits for each."""
    plain = replace(settings, speculative_algorithm="NONE")
    return _load(plain, folder, tokenizer_size, heartbeat, keep_states)[0]


def _load(
    settings: Settings,
    folder: Path,
    tokenizer_size: int | None,
    heartbeat: NDArray[np.uint64],
    keep_states: bool,
) -> tuple[Runner, Drafter | None]:
    began = time.monotonic()
    config = read_config(folder, settings.json_model_override_args)
    program = build_program(config, None if settings.dtype == "auto" else settings.dtype)
    device, hardware = open_device(settings)
    dummy = settings.load_format == "dummy"
    draft = read_draft(settings, program, folder, config, not device, not dummy)
    program = draft.target if draft else keeping_states(program) if keep_states else program
    scheme = read_scheme(folder, config, settings.quantization)
    checkpoint = (
        DummyCheckpoint(program, scheme)
        if dummy
        else Checkpoint(folder, program, scheme, settings.load_format)
    )
    drafted = None
    if draft:
        draft_checkpoint, token_ids = open_draft(draft, checkpoint, settings.load_format)
        drafted = draft.program, draft_checkpoint.scheme
    plan = make_plan(program, settings, hardware, tokenizer_size, checkpoint.scheme, drafted)
    if not device:
        _note_gpu_flags(settings)

    def start(program: Program, checkpoint: Checkpoint, plan: Plan, target: Any = None) -> Runner:
        try:
            if not device:
                from ferrule.backends.cpu.executor import CpuExecutor

                return CpuExecutor(program, checkpoint, plan, settings, heartbeat, target)
            from ferrule.backends.torch import executor

            return executor.start(program, checkpoint, plan, settings, device, heartbeat, target)
        except MemoryError:
            raise StartError(
                "Too little memory: the system refused to map the weights and the KV pool; "
                "lower --max-total-tokens, or raise `ulimit -v`."
            ) from None

    target = start(program, checkpoint, plan)
    drafter: Drafter | None = None
    if draft:
        runner = start(draft.program, draft_checkpoint, draft_plan(plan, draft.program), target)
        drafter = ModelDrafter(runner, token_ids, plan)
    elif plan.speculation:
        drafter = NgramDrafter(plan.speculation.breadth)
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
    return target, drafter


def open_device(settings: Settings) -> tuple["Cpu | None", Hardware]:
    """The torch executor's device, if that executor is to run; and what the plan may count on."""
    device = None
    if (on_gpu := _takes_gpu(settings)) or settings.executor == "torch":
        if not find_spec("torch"):
            raise StartError(f"--executor torch needs torch: {INSTALL}.")
        from ferrule.backends.torch.device import Cpu, Gpu

        device = Gpu(settings) if on_gpu else Cpu(settings)
    return device, device.hardware if device else Hardware(free_memory_bytes())


def _takes_gpu(settings: Settings) -> bool:
    """Imports torch only where there is a sign of a GPU."""
    if settings.device == "cuda" and settings.executor == "native":
        raise StartError("--executor native runs on the CPU, not on --device cuda; remove one.")
    if settings.device == "cpu" or settings.executor == "native":
        return False
    if settings.device == "auto" and not has_gpu():
        return False
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        obstacle = f"{missing[0]} is not installed: {INSTALL}"
    else:
        from ferrule.backends.torch.device import why_no_gpu

        obstacle = why_no_gpu()
    if obstacle and settings.device == "cuda":
        raise StartError(f"--device cuda cannot be used, since {obstacle}.")
    if obstacle:
        logger.warning("This machine has a GPU, but the CPU is used, since %s.", obstacle)
    return not obstacle


def _note_gpu_flags(settings: Settings) -> None:
    always = ("device", "executor", "enable_deterministic_inference")
    flags = [f for f in FLAGS.values() if f.topic == "GPUs" and f.name not in always]
    given = [dashed(f.name) for f in flags if getattr(settings, f.name) != f.default]
    if given := given + [DEEPGEMM_VARIABLE] * asks_for_deepgemm():
        logger.warning("Ignoring %s: the model runs on the CPU.", ", ".join(given))
