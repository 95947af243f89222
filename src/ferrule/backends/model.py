"""A model as one rank sees it: checked, and ready to plan, before any weight is read."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ferrule.backends.devices import open_device
from ferrule.core.errors import StartError
from ferrule.core.executor import Runner
from ferrule.core.mesh import mesh_of
from ferrule.core.plan import Plan
from ferrule.core.program import Program
from ferrule.core.settings import Settings
from ferrule.core.version import VERSION
from ferrule.models import build_program
from ferrule.models.drafts import keeping_states
from ferrule.planning.placement import place
from ferrule.planning.planner import draft_plan, make_plan, rank_plan
from ferrule.planning.ranks import check_layout
from ferrule.speculation.drafts import open_draft, read_draft
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.dummy import DummyCheckpoint
from ferrule.weights.schemes import read_scheme

if TYPE_CHECKING:
    from ferrule.backends.ranks.exchange import Exchanger


class Model:
    def __init__(
        self, settings: Settings, folder: Path, share: tuple[int, int], keep_states: bool = False
    ) -> None:
        """`share` is the rank's number among those on its host, and their count."""
        self.settings, self.folder, self.share = settings, folder, share
        self.mesh = mesh_of(settings)
        config = read_config(folder, settings.json_model_override_args)
        program = build_program(config, None if settings.dtype == "auto" else settings.dtype)
        self.device, self.hardware = open_device(settings, share[0])
        dummy = settings.load_format == "dummy"
        draft = read_draft(settings, program, folder, config, not self.device, not dummy)
        if draft:
            program = draft.target
        elif keep_states:
            program = keeping_states(program)
        self.programs = [program, *([draft.program] if draft else [])]
        check_layout(self.programs, settings)
        scheme = read_scheme(folder, config, settings.quantization)
        self._checkpoints = [
            DummyCheckpoint(program, scheme)
            if dummy
            else Checkpoint(folder, program, scheme, settings.load_format)
        ]
        self.draft_tokens: Sequence[int] = ()  # one for each column of the draft's logits
        if draft:
            opened, self.draft_tokens = open_draft(
                draft, self._checkpoints[0], settings.load_format
            )
            self._checkpoints.append(opened)

    def identity(self) -> dict[str, str]:
        """What two machines must agree on to compute the same values."""
        from ferrule.backends.cpu.kernels import choose_kernels

        return {
            "the version": VERSION,
            "the kernel set": self.device.place.type if self.device else choose_kernels(),
            "DeepEP": str(self.mesh.dispatch != "none" and bool(find_spec("deep_ep"))),
            "the config": _digest((self.programs[0].ops, self.programs[0].dtype)),
            "the checkpoint": self._checkpoints[0].fingerprint(),
            "the draft": "".join(checkpoint.fingerprint() for checkpoint in self._checkpoints[1:]),
            "the token map": _digest(list(self.draft_tokens)),
        }

    def plan(self, memory_bytes: int, tokenizer_size: int | None) -> Plan:
        schemes = (checkpoint.scheme for checkpoint in self._checkpoints)
        (program, scheme), *draft = zip(self.programs, schemes, strict=True)
        hardware = replace(self.hardware, memory_bytes=memory_bytes)
        plan = make_plan(program, self.settings, hardware, tokenizer_size, scheme, *draft)
        if not plan.transfers:
            return plan
        kv, size, facts = plan.kv, plan.transfers.page_bytes, self.identity()
        identity = {
            "the kept states' width (an EAGLE draft)": str(plan.state_width),
            "--quantization": self.settings.quantization,
            "the KV layout": f"{self.hardware.executor}, {kv.element}, {size} bytes a page",
        } | {name: facts[name] for name in ("the kernel set", "the config", "the checkpoint")}
        return structs.replace(plan, transfers=structs.replace(plan.transfers, identity=identity))

    def start(
        self, plan: Plan, heartbeat: NDArray[np.uint64], exchanger: "Exchanger | None" = None
    ) -> list[Runner]:
        """Loads this rank's weights. Gives the runner of the target, then that of any draft."""
        runners: list[Runner] = []
        for program, checkpoint in zip(self.programs, self._checkpoints, strict=True):
            placed = place(program, self.mesh, exchanger.rank if exchanger else 0)
            own = rank_plan(draft_plan(plan, program) if runners else plan, placed)
            shared = heartbeat, runners[0] if runners else None, exchanger
            try:
                runners.append(self._runner(placed, checkpoint, own, *shared))
            except MemoryError:
                raise StartError(
                    "Too little memory: the system refused to map the weights and the KV pool; "
                    "lower --max-total-tokens, or raise `ulimit -v`."
                ) from None
        if exchanger:
            exchanger.forget_traffic()
        return runners

    def _runner(self, program: Program, checkpoint: Checkpoint, plan: Plan, *shared: Any) -> Runner:
        if not self.device:
            from ferrule.backends.cpu.executor import CpuExecutor

            return CpuExecutor(program, checkpoint, plan, self.settings, self.share, *shared)
        from ferrule.backends.torch import executor

        return executor.start(program, checkpoint, plan, self.settings, self.device, *shared)


def _digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
