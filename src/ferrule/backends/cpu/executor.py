"""Runs steps on the native Machine. Each call returns when its work is done."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.collectives import Exchanger
from ferrule.backends.cpu import _native
from ferrule.backends.cpu.kernels import choose_kernels
from ferrule.backends.cpu.lowering import Shared, lower
from ferrule.config.settings import Settings
from ferrule.memory.pool_memory import HostSpace, PoolMemory
from ferrule.program.ops import Program
from ferrule.protocol.executor import NOT_FINITE, UNCONSTRAINED, Constraints, Image, Masks
from ferrule.protocol.noise import noise_key
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Admit, Outcome, Resize, Result, Score, Step
from ferrule.utils.system import discard_memory, run_on, running_on, thread_cpus, trim_heap
from ferrule.weights.checkpoint import Checkpoint


class CpuExecutor:
    waits = True

    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        plan: Plan,
        settings: Settings,
        share: tuple[int, int],
        heartbeat: NDArray[np.uint64],
        target: "CpuExecutor | None" = None,
        exchanger: Exchanger | None = None,
    ) -> None:
        """A draft's runner shares the threads, states and vocabulary of its `target`.

        `share` is this rank's number among those on the host, and their count.
        """
        program = checkpoint.for_cache(program, plan.kv.element)
        self._home, self._cpus = thread_cpus(settings.cpu_threads, *share)
        self.kernels = choose_kernels()
        self.plan, self.program, self.scheme = plan, program, checkpoint.scheme
        self.description = f"cpu, {self.kernels} kernels, {len(self._cpus)} threads"
        with running_on(self._home):  # Memory comes from the NUMA node that first touches it.
            self.shared: Shared = (
                target.shared if target else Shared.new(self._cpus, plan, exchanger)
            )
            self.machine, self.logits, self.weight_bytes, self._buffers = lower(
                program, checkpoint, plan, self.shared, self.kernels, heartbeat
            )
            self._memory = PoolMemory(plan)
            regions: list[NDArray[Any]] = [self.machine.pool()]
            regions += [self.shared.states] if plan.state_width and not target else []
            for region in regions:
                space = HostSpace(region.reshape(-1).view(np.uint8))
                self._memory.add(space, region.nbytes // plan.pages)
                if not plan.elastic:
                    space.fill()
        self._began = 0.0

    def enter_thread(self) -> None:
        run_on(self._home)
        _native.pin_thread(self._cpus[0])

    def forward(self, step: Step) -> None:
        self._began = time.perf_counter()
        for admit in step.admits:
            self.machine.admit(admit.seat, _admission(admit))
        self.machine.forward(
            [
                _native.Run(
                    r.seat, r.rows, r.pages, r.sample, r.score_from, r.scored, r.tree, r.tokens
                )
                for r in step.runs
            ]
        )

    def sample(
        self, masks: Masks, constraints: Constraints = UNCONSTRAINED
    ) -> Callable[[], Outcome]:
        results = _results(self.machine.sample(masks))
        outcome = Outcome(results, time.perf_counter() - self._began)
        return lambda: outcome

    def idle(self) -> None:
        self.machine.forward([])

    def follow(self, nodes: Mapping[int, int], masks: Masks) -> list[Result]:
        results = dict(zip(sorted(nodes), _results(self.machine.follow(nodes, masks)), strict=True))
        return [results[index] for index in nodes]

    def guess(self, top: int) -> tuple[list[list[int]], list[list[float]]]:
        return self.machine.guess(top)

    def read_pages(self, pages: list[tuple[int, Image]]) -> None:
        for page, image in pages:
            image.kv[:], image.states[:] = self._image(page)

    def write_pages(self, pages: list[tuple[int, Image]]) -> None:
        for page, image in pages:
            own = self._image(page)
            own.kv[:], own.states[:] = image

    def read_states(self, pages: list[int]) -> NDArray[np.uint16]:
        width = self.plan.state_width
        return self.shared.states.reshape(self.plan.pages, -1, width)[pages].reshape(-1, width)

    def resize(self, change: Resize) -> bool:
        if change.rest:
            self.machine.discard_scratch()
            for buffer in self._buffers:
                discard_memory(buffer.ctypes.data, buffer.nbytes)
            trim_heap()
        return self._memory.resize(change)

    def close(self) -> None:
        del self.machine, self.shared, self._memory

    def _image(self, page: int) -> Image:
        kv, states = self.plan.kv, self.shared.states.reshape(self.plan.pages, -1)[page]
        heads = self.machine.pool()[page, : kv.page_bytes].reshape(kv.layers, kv.heads, -1)
        return Image(heads, states.view(np.uint8))


def _results(native: list[Any]) -> list[Result]:
    return [
        Result(got[0], [Score(*s) for s in got[1]], [Score(*s) for s in got[2]])
        if got
        else Result(fault=NOT_FINITE)
        for got in native
    ]


def _admission(admit: Admit) -> _native.Admission:
    request = admit.request
    s, logprobs = request.sampling, request.logprobs
    sampling = _native.Sampling(
        s.temperature,
        s.top_p,
        s.min_p,
        s.top_k,
        s.repetition_penalty,
        s.frequency_penalty,
        s.presence_penalty,
        noise_key(s.seed, admit.choice),
    )
    return _native.Admission(
        request.prompt + admit.output,
        len(request.prompt),
        admit.cached,
        sampling,
        list(s.logit_bias),
        list(s.logit_bias.values()),
        list(request.stop_token_ids),
        request.min_new_tokens,
        logprobs.top if logprobs else None,
        logprobs.token_ids if logprobs else (),
    )
