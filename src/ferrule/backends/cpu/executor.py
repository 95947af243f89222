"""Runs steps on the native Machine, from a thread of its own so that the worker never waits."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import _native
from ferrule.backends.cpu.kernels import choose_kernels
from ferrule.backends.cpu.lowering import lower
from ferrule.backends.executor import NOT_FINITE, Masks
from ferrule.backends.noise import noise_key
from ferrule.core.plan import Plan
from ferrule.core.program import Program
from ferrule.core.settings import Settings
from ferrule.core.step import Admit, Outcome, Result, Score, Step
from ferrule.core.system import thread_cpus
from ferrule.weights.checkpoint import Checkpoint


class CpuExecutor:
    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        plan: Plan,
        settings: Settings,
        heartbeat: NDArray[np.uint64],
    ) -> None:
        cpus, kernels = thread_cpus(settings.cpu_threads), choose_kernels()
        self.plan = plan
        self.description = f"cpu, {kernels} kernels, {len(cpus)} threads"
        self.program, self.kernels, self.device = program, kernels, _native.Device(cpus)
        self.scheme = checkpoint.scheme
        self.machine, self.logits, self.weight_bytes = lower(
            program, checkpoint, plan, self.device, kernels, heartbeat
        )
        self._steps: SimpleQueue[Step | None] = SimpleQueue()
        self._masks: SimpleQueue[Masks] = SimpleQueue()
        self._outcomes: SimpleQueue[Outcome | Exception] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=(cpus[0],), name="executor", daemon=True)
        self._thread.start()

    def forward(self, step: Step) -> None:
        self._steps.put(step)

    def sample(self, masks: Masks) -> Callable[[], Outcome]:
        self._masks.put(masks)
        return self._outcome

    def close(self) -> None:
        self._steps.put(None)
        self._masks.put({})
        self._thread.join()
        del self.machine, self.device

    def _outcome(self) -> Outcome:
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _serve(self, cpu: int) -> None:
        _native.pin_thread(cpu)
        try:
            while step := self._steps.get():
                self._outcomes.put(self._run(step))
        except Exception as error:
            self._outcomes.put(error)

    def _run(self, step: Step) -> Outcome:
        began = time.perf_counter()
        for admit in step.admits:
            self.machine.admit(admit.seat, _admission(admit))
        self.machine.forward(
            [
                _native.Run(r.seat, r.rows, r.pages, r.sample, r.score_from, r.scored)
                for r in step.runs
            ]
        )
        results = [
            Result(got[0], [Score(*s) for s in got[1]], [Score(*s) for s in got[2]])
            if got
            else Result(fault=NOT_FINITE)
            for got in self.machine.sample(self._masks.get())
        ]
        return Outcome(results, time.perf_counter() - began)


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
