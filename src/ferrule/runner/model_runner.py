"""Runs the scheduler's steps: copy pages in, draft, forward, sample, accept, copy pages out."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

from ferrule.protocol.controls import Control
from ferrule.protocol.executor import (
    UNCONSTRAINED,
    Backend,
    ControlError,
    GrammarStates,
    Masks,
)
from ferrule.protocol.step import Step, StepOutput
from ferrule.runner.captures import CaptureReader
from ferrule.runner.controls import RankControls
from ferrule.runner.page_copier import PageCopier, TierCopier, reserve_host_cache
from ferrule.runner.rank_model import RankModel
from ferrule.runner.speculation.model import ModelProposer
from ferrule.runner.speculation.ngram import NgramProposer
from ferrule.runner.speculation.speculator import Speculator
from ferrule.runner.thread import RunnerThread


class ModelRunner:
    """The Executor of one rank. DistributedExecutor extends it to several."""

    def __init__(self, model: RankModel, draft_tokens: Sequence[int], staging: int) -> None:
        """`draft_tokens` has the token of each column of the draft's logits, and `staging` is a
        descriptor of the memory for KV transfers.
        """
        self._model, self._controls = model, RankControls(model)
        self._draft_tokens, self._staging = draft_tokens, staging
        self.host_cache = reserve_host_cache(model.backends[0].plan)
        self._bind()
        self.plan, self.description = self.target.plan, self.target.description
        self._step = Step([], [])
        self._forward_s = self._encode_s = 0.0
        # A plain step on a GPU only queues work, so it is spared the hop to another thread.
        reads_pages = self._copier or self._tiers or self._captures
        blocks = self.target.waits or self.speculator or reads_pages
        self._thread = RunnerThread(self.target.enter_thread) if blocks else None

    def execute(self, step: Step) -> None:
        if self._thread:
            self._thread.submit(partial(self._forward, step))  # An error comes out of `sample`.
        else:
            self._forward(step)

    def sample(
        self, masks: Masks, grammar_states: GrammarStates = UNCONSTRAINED
    ) -> Callable[[], StepOutput]:
        if self._thread:
            return self._thread.submit(partial(self._finish, masks, grammar_states)).result
        if self._step.encodes:  # It has waited for the device already.
            output = self._finish(masks, grammar_states)
            return lambda: output
        return self.target.sample(masks)

    def control(self, control: Control) -> Future[list[Any]]:
        if self._thread:
            return self._thread.submit(partial(self._control, control))
        future: Future[list[Any]] = Future()
        try:
            future.set_result(self._control(control))
        except ControlError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        for backend in reversed(self._model.backends):  # A draft uses its target's memory.
            backend.close()

    def _step_backends(self) -> Sequence[Backend]:
        """Those that steps go to: the target's, and then any draft's."""
        return self._model.backends

    def _bind(self) -> None:
        """Makes all that holds a back end. A change of weights replaces those."""
        self._bound = self._model.backends[0]
        self.target, *drafts = self._step_backends()
        plan = self.target.plan
        self.speculator: Speculator | None = None
        proposer = ModelProposer(drafts[0], self._draft_tokens, plan) if drafts else None
        if proposer:
            self.speculator = Speculator(self.target, proposer)
        elif plan.speculation:
            self.speculator = Speculator(self.target, NgramProposer(plan.speculation.top_k))
        self._copier = (
            PageCopier.for_transfers(self.target, self._staging) if plan.transfers else None
        )
        self._tiers = TierCopier(self.target, proposer, self.host_cache) if plan.tiers else None
        self._captures = CaptureReader(self.target) if plan.captures else None

    def _control(self, control: Control) -> list[Any]:
        results = self._apply(control)
        if self._model.backends and self._model.backends[0] is not self._bound:
            self._bind()
        return results

    def _forward(self, step: Step) -> None:
        self._step = step
        if self._copier and step.imports:
            self._copier.copy_in(step.imports)
            if self.speculator:  # An imported page has no draft KV.
                self.speculator.proposer.recycle([page for page, *_ in step.imports])
        if self._copier and step.state_imports:
            self._copier.copy_states_in(step.state_imports)
        if self._tiers and step.offloads:
            self._tiers.offload(step.offloads)
        if self._tiers and step.restores:
            self._tiers.restore(step.restores)
        self._encode_s = self.target.encode(step.encodes) if step.encodes else 0.0
        if step.scheduled:
            if self.speculator:
                step = self.speculator.draft(step)
            began = perf_counter()
            self.target.forward(step)
            self._forward_s = perf_counter() - began

    def _finish(self, masks: Masks, grammar_states: GrammarStates) -> StepOutput:
        step, output = self._step, StepOutput([], 0)
        if step.scheduled:
            began = perf_counter()
            output = self.target.sample(masks)()
            if self.speculator:
                verify_s = self._forward_s + perf_counter() - began  # without the wait for masks
                self.speculator.accept(output, grammar_states, verify_s)
            if self._captures:
                self._captures.add_rows(step, output.results)
        if self._copier and step.exports:
            self._copier.copy_out(step.exports)
        if self._copier and step.state_exports:
            self._copier.copy_states_out(step.state_exports)
        output.encode_seconds = self._encode_s
        return output

    def _apply(self, control: Control) -> list[Any]:
        return [self._controls.apply(control)]
