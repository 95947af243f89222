"""A model as one rank sees it: checked, and ready to plan, before any weight is read."""

from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ferrule.backends.devices import open_device
from ferrule.config.mesh import mesh_of
from ferrule.config.settings import Settings
from ferrule.planning.placement import place
from ferrule.planning.planner import draft_plan, make_plan, rank_plan
from ferrule.program.ops import Program
from ferrule.protocol.executor import DeviceBackend
from ferrule.protocol.plan import Plan
from ferrule.runner.files import ModelPrograms
from ferrule.utils.errors import StartError
from ferrule.utils.version import VERSION
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.identity import digest_of, weights_digest

if TYPE_CHECKING:
    from ferrule.backends.collectives import Communicator

# Parts of the identity that the target's KV does not depend on, or that its layout says better.
NOT_OF_KV = ("DeepEP", "the draft", "the token map", "--kv-cache-dtype")


class Model:
    def __init__(
        self,
        settings: Settings,
        folder: Path,
        share: tuple[int, int],
        store_hidden: bool = False,
        heartbeat: NDArray[np.uint64] | None = None,
    ) -> None:
        """`share` is the rank's number among those on its host, and their count.

        `heartbeat` counts up while the weights are hashed.
        """
        self.settings, self.folder, self.share = settings, folder, share
        self.mesh = mesh_of(settings)
        self.device, self.hardware = open_device(settings, share[0])
        files = ModelPrograms(settings, folder, not self.device, store_hidden=store_hidden)
        self.programs, self.draft_tokens = files.programs, files.draft_tokens
        self._checkpoints, self._sources = files.checkpoints, files.sources
        self.digests = files.digests
        if heartbeat is not None:
            self.digests.progress = partial(_beat, heartbeat)

    def identity(self) -> dict[str, str]:
        """What two processes must agree on to compute the same values.

        This waits for every byte of the weights to be hashed, unless an earlier start did that.
        """
        settings, program = self.settings, self.programs[0]
        (config, weights), *draft = [
            (source.config_digest, weights_digest(source.weight_files, self.digests))
            for source in self._sources
        ]
        draft_form = settings.speculative_algorithm, settings.speculative_draft_model_quantization
        return {
            "the version": VERSION,
            "the checkpoint": weights,
            "the config": config,
            "the network": digest_of(repr(program.ops)),  # A draft adds ops to it.
            "the dtype": program.dtype,
            "--quantization": settings.quantization,
            "--kv-cache-dtype": settings.kv_cache_dtype,
            "the kernel set": self._kernel_set,
            "DeepEP": str(self.mesh.dispatch != "none" and bool(find_spec("deep_ep"))),
            "the draft": digest_of([draft, draft_form]) if draft else "none",
            "the token map": digest_of(list(self.draft_tokens)) if draft else "none",
        }

    @cached_property
    def _kernel_set(self) -> str:
        if self.device:
            return self.device.place.type
        from ferrule.backends.cpu.kernels import choose_kernels

        return choose_kernels()

    def plan(self, memory_bytes: int, tokenizer_size: int | None) -> Plan:
        schemes = (checkpoint.scheme for checkpoint in self._checkpoints)
        (program, scheme), *draft = zip(self.programs, schemes, strict=True)
        hardware = replace(self.hardware, memory_bytes=memory_bytes)
        plan = make_plan(program, self.settings, hardware, tokenizer_size, scheme, *draft)
        if not plan.transfers:
            return plan
        kv, size, facts = plan.kv, plan.transfers.page_bytes, self.identity()
        identity = {
            "the kept states' width (an EAGLE draft)": str(plan.hidden_width),
            "the cache groups' windows": str([group.window for group in kv.groups]),
            "the KV layout": f"{self.hardware.executor}, {kv.element}, {size} bytes a page",
        } | {name: value for name, value in facts.items() if name not in NOT_OF_KV}
        return structs.replace(plan, transfers=structs.replace(plan.transfers, identity=identity))

    def start(
        self, plan: Plan, heartbeat: NDArray[np.uint64], communicator: "Communicator | None" = None
    ) -> list[DeviceBackend]:
        """Loads this rank's weights. Gives the back end of the target, then that of any draft."""
        backends: list[DeviceBackend] = []
        for program, checkpoint in zip(self.programs, self._checkpoints, strict=True):
            placed = place(program, self.mesh, communicator.rank if communicator else 0)
            own = rank_plan(draft_plan(plan, program) if backends else plan, placed)
            shared = heartbeat, backends[0] if backends else None, communicator
            try:
                backends.append(self._backend(placed, checkpoint, own, *shared))
            except MemoryError:
                raise StartError(
                    "Too little memory: the system refused to map the weights and the KV pool; "
                    "lower --max-total-tokens, or raise `ulimit -v`."
                ) from None
        self.digests.check_unchanged()
        if communicator:
            communicator.reset_comm_stats()
        return backends

    def _backend(
        self, program: Program, checkpoint: Checkpoint, plan: Plan, *shared: Any
    ) -> DeviceBackend:
        if not self.device:
            from ferrule.backends.cpu.executor import CpuExecutor

            return CpuExecutor(program, checkpoint, plan, self.settings, self.share, *shared)
        from ferrule.backends.torch import executor

        return executor.start(program, checkpoint, plan, self.settings, self.device, *shared)


def _beat(heartbeat: NDArray[np.uint64]) -> None:
    heartbeat[0] += 1
