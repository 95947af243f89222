"""A model as one rank sees it: checked, and ready to plan, before any weight is read."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from ferrule.planning.planner import draft_plan, rank_plan
from ferrule.program.ops import Program
from ferrule.protocol.executor import DeviceBackend
from ferrule.protocol.plan import Plan
from ferrule.runner.files import ModelPrograms, optional_by_default
from ferrule.utils.errors import StartError
from ferrule.utils.version import VERSION
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.disk_cache import WeightCache, code_digest
from ferrule.weights.identity import digest_of, weights_digest

if TYPE_CHECKING:
    from ferrule.backends.collectives import Communicator

logger = logging.getLogger("ferrule")

# Parts of the identity that the target's KV does not depend on, or that its layout says better.
NOT_OF_KV = ("DeepEP", "the draft", "the token map", "--kv-cache-dtype")
# The code that decides what a quantizer gives.
QUANTIZER_MODULES = (
    *(f"weights.{name}" for name in ("floats", "forms", "integers", "quantize")),
    *("backends.cpu.packing", "backends.cpu._native"),
)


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
        self._files = files
        self.digests = files.digests
        for note in files.notes() if share[0] == 0 else ():
            logger.warning("%s", note)
        if heartbeat is not None:
            self.digests.progress = partial(_beat, heartbeat)

    def identity(self) -> dict[str, str]:
        """What two processes must agree on to compute the same values.

        This waits for every byte of the weights to be hashed, unless an earlier start did that.
        """
        settings = self.settings
        (config, weights), *draft = [
            (source.config_digest, weights_digest(source.weight_files, self.digests))
            for source in self._files.sources
        ]
        # The default's draft is left out, since a restarted worker may have no room for it.
        program = self.programs[0] if draft else self._files.target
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
        hardware = replace(self.hardware, memory_bytes=memory_bytes)
        plan = self._files.plan(self.settings, hardware, tokenizer_size)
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
        rank = communicator.rank if communicator else 0

        def load(program: Program) -> None:
            checkpoint = self._files.checkpoints[len(backends)]
            caches.enter_context(self._weight_cache(len(backends), rank))
            placed = place(program, self.mesh, rank)
            own = rank_plan(draft_plan(plan, program) if backends else plan, placed)
            shared = heartbeat, backends[0] if backends else None, communicator
            try:
                backends.append(self._backend(placed, checkpoint, own, *shared))
            except MemoryError:
                raise StartError(
                    "Too little memory: the system refused to map the weights and the KV pool; "
                    "lower --max-total-tokens, or raise `ulimit -v`."
                ) from None

        has_room = plan.speculation and plan.speculation.kv
        with ExitStack() as caches:
            load(self.programs[0] if has_room or len(self.programs) == 1 else self._files.target)
            if plan.vision:
                self._files.vision.load(backends[0], native=not self.device)
            if has_room:
                with optional_by_default(self.settings):
                    load(self.programs[1])
            self.digests.check_unchanged()
        if communicator:
            communicator.reset_comm_stats()
        return backends

    @contextmanager
    def _weight_cache(self, index: int, rank: int) -> Iterator[None]:
        """For the target's checkpoint or the draft's. A failed start adds nothing to the cache."""
        settings, checkpoint = self.settings, self._files.checkpoints[index]
        sources = self._files.sources[: index + 1]  # A draft borrows from its target.
        is_stored = all(source.weight_files for source in sources)
        if not (settings.weight_cache_size and checkpoint.scheme.at_load and is_stored):
            yield
            return
        specs = [find_spec(f"ferrule.{name}") for name in QUANTIZER_MODULES]
        code = code_digest(Path(spec.origin) for spec in specs if spec and spec.origin)
        forms = [quantizer.form for quantizer in checkpoint.scheme.at_load.values()]
        quantizer = VERSION, code, np.__version__, self._kernel_set, forms
        part = index, self.programs[index].dtype, repr(self.mesh), rank

        def key() -> str:
            files = [
                (s.config_digest, weights_digest(s.weight_files, self.digests)) for s in sources
            ]
            self.digests.check_unchanged()
            return digest_of([files, quantizer, part])

        limit_bytes, loaded = settings.weight_cache_size, False
        checkpoint.cache = cache = WeightCache(key, self.digests.known, limit_bytes, self.share[1])
        try:
            yield
            loaded = True
        finally:
            checkpoint.cache = None
            cache.close(keep=loaded)

    def _backend(
        self, program: Program, checkpoint: Checkpoint, plan: Plan, *shared: Any
    ) -> DeviceBackend:
        if not self.device:
            from ferrule.backends.cpu.executor import CpuExecutor

            executor_for = partial(CpuExecutor, kernels=self._kernel_set)
            return executor_for(program, checkpoint, plan, self.settings, self.share, *shared)
        from ferrule.backends.torch import executor

        return executor.start(program, checkpoint, plan, self.settings, self.device, *shared)


def _beat(heartbeat: NDArray[np.uint64]) -> None:
    heartbeat[0] += 1
