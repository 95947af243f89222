"""Runs steps on the native CpuModel. Each call returns when its work is done."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.collectives import Communicator
from ferrule.backends.cpu import _native
from ferrule.backends.cpu.kernels import choose_kernels
from ferrule.backends.cpu.lowering import Shared, lower
from ferrule.backends.cpu.steps import add_pooled, native_step
from ferrule.backends.cpu.tower import NativePass, store_features
from ferrule.backends.tower import TowerRunner
from ferrule.config.settings import Settings
from ferrule.memory.pool_memory import HostSpace, PoolMemory
from ferrule.program.program import Program
from ferrule.program.tower import Tower
from ferrule.protocol.executor import NOT_FINITE, Masks, PageBytes, StateBytes
from ferrule.protocol.plan import Plan
from ferrule.protocol.step import Encode, Resize, SequenceOutput, Step, StepOutput, TokenLogprobs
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
        communicator: Communicator | None = None,
        kernels: str | None = None,
    ) -> None:
        """A draft's executor shares the threads, states and vocabulary of its `target`.

        `share` is this rank's number among those on the host, and their count. `kernels` is a set
        that has passed its self-test.
        """
        program = checkpoint.for_cache(program, plan.kv.element)
        self._home, self._cpus = thread_cpus(settings.cpu_threads, *share)
        self.kernels = kernels or choose_kernels()
        self.plan, self.program, self.scheme = plan, program, checkpoint.scheme
        self.description = f"cpu, {self.kernels} kernels, {len(self._cpus)} threads"
        with running_on(self._home):  # Memory comes from the NUMA node that first touches it.
            shared = target.shared if target else Shared.new(self._cpus, plan, communicator)
            self.shared: Shared = shared
            lowered = lower(program, checkpoint, plan, shared, self.kernels, heartbeat)
            self.cpu_model, self.logits, self.weight_bytes, self._buffers = lowered[:4]
            self.states, self.adapters = lowered.states, lowered.adapters
            if self.states and settings.disable_elastic_memory:
                self.states.space.fill()
            self._memory = PoolMemory(plan)
            regions: list[NDArray[Any]] = [self.cpu_model.pool()] if plan.kv.page_bytes else []
            regions += [self.shared.states] if plan.hidden_width and not target else []
            for region in regions:
                space = HostSpace(region.reshape(-1).view(np.uint8))
                self._memory.add(space, region.nbytes // plan.pages)
                if settings.disable_elastic_memory and not plan.elastic:
                    space.fill()
        self._heartbeat = heartbeat
        self._tower: TowerRunner | None = None
        self._began, self._step = 0.0, Step([], [])

    def load_tower(self, tower: Tower, checkpoint: Checkpoint) -> None:
        def make_pass(program: Program, plan: Plan) -> NativePass:
            lowered = lower(program, checkpoint, plan, self.shared, self.kernels, self._heartbeat)
            self._buffers += lowered.buffers
            return NativePass(program, lowered)

        store = partial(store_features, self.shared.image_features)
        with running_on(self._home):
            self._tower = TowerRunner(tower, checkpoint, self.plan, "bfloat16", make_pass, store)

    def encode(self, encodes: list[Encode]) -> float:
        assert self._tower
        began = time.perf_counter()
        self._tower.run(encodes)
        return time.perf_counter() - began

    def enter_thread(self) -> None:
        run_on(self._home)
        _native.pin_thread(self._cpus[0])

    def forward(self, step: Step) -> None:
        self._began, self._step = time.perf_counter(), step
        if self.adapters:
            self.adapters.assign(step.scheduled)
        self.cpu_model.forward(*native_step(step, self.plan.vision))

    def sample(self, masks: Masks) -> Callable[[], StepOutput]:
        results = _results(self.cpu_model.sample(masks))
        if self.plan.pooling:
            add_pooled(results, self._step.scheduled, self.logits)
        step_output = StepOutput(results, time.perf_counter() - self._began)
        return lambda: step_output

    def idle(self) -> None:
        if self.adapters:
            self.adapters.assign([])
        self.cpu_model.idle()

    def accept(self, nodes: Mapping[int, int], masks: Masks) -> list[SequenceOutput]:
        return _results(self.cpu_model.accept(dict(nodes), masks))

    def top_logits(self, top: int) -> tuple[list[list[int]], list[list[float]]]:
        return self.cpu_model.top_logits(top)

    def read_pages(self, pages: list[tuple[int, PageBytes]]) -> None:
        for page, page_bytes in pages:
            page_bytes.kv[:], page_bytes.states[:] = self._page(page, len(page_bytes.kv))

    def write_pages(self, pages: list[tuple[int, PageBytes]]) -> None:
        for page, page_bytes in pages:
            kv, states = self._page(page, len(page_bytes.kv))
            kv[:], states[:] = page_bytes.kv, page_bytes.states

    def read_states(self, pieces: list[StateBytes]) -> None:
        assert self.states
        self.cpu_model.replay()
        for piece in pieces:
            piece.data[:] = self.states.view(piece)

    def write_states(self, pieces: list[StateBytes]) -> None:
        assert self.states
        self.cpu_model.replay()
        for piece in pieces:
            self.states.view(piece)[:] = piece.data

    def read_hidden(self, pages: list[int]) -> NDArray[np.uint16]:
        width = self.plan.hidden_width
        return self.shared.states.reshape(self.plan.pages, -1, width)[pages].reshape(-1, width)

    def resize(self, change: Resize) -> bool:
        if change.rest:
            if self.states:
                self.cpu_model.replay()
                self.states.rest(change.free_checkpoints)
            self.cpu_model.discard_scratch()
            for buffer in self._buffers:
                discard_memory(buffer.ctypes.data, buffer.nbytes)
            trim_heap()
        return self._memory.resize(change)

    def close(self) -> None:
        del self.cpu_model, self.shared, self._memory, self.states, self._tower, self.adapters
        del self.logits, self._buffers

    def _page(self, page: int, kv_bytes: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        states = self.shared.states.reshape(self.plan.pages, -1)[page]
        return self.cpu_model.pool()[page, :kv_bytes], states.view(np.uint8)


def _results(native: list[Any]) -> list[SequenceOutput]:
    return [
        SequenceOutput(
            got[0], [TokenLogprobs(*s) for s in got[1]], [TokenLogprobs(*s) for s in got[2]]
        )
        if got
        else SequenceOutput(fault=NOT_FINITE)
        for got in native
    ]
