"""Runs steps on a torch device. A step's calls are the same, whether eager or in a graph."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backends.executor import NOT_FINITE, Masks
from ferrule.backends.torch.batch import (
    FAULT,
    NAMED_SCORES,
    SCORE_WIDTH,
    TOP_IDS,
    TOP_SCORES,
    Batch,
    Shape,
    Span,
    State,
    Tiling,
    batch_words,
)
from ferrule.backends.torch.cache import Cache
from ferrule.backends.torch.device import Device
from ferrule.backends.torch.flashinfer import use_flashinfer
from ferrule.backends.torch.lowering import Lowering, check_ops
from ferrule.backends.torch.seats import Layout, Seats
from ferrule.backends.torch.toolkit import choose_toolkit
from ferrule.core.errors import StartError
from ferrule.core.plan import KV_ELEMENT_BYTES, Plan
from ferrule.core.program import Program
from ferrule.core.request import Logprobs
from ferrule.core.settings import Settings
from ferrule.core.step import Outcome, Result, Score, Step
from ferrule.planning.gpu import PATCHES
from ferrule.weights.checkpoint import Checkpoint


def start(
    program: Program,
    checkpoint: Checkpoint,
    plan: Plan,
    settings: Settings,
    device: Device,
    heartbeat: NDArray[np.uint64],
) -> "TorchExecutor":
    try:
        return TorchExecutor(program, checkpoint, plan, settings, device, heartbeat)
    except torch.OutOfMemoryError:
        raise StartError(
            f"The {device.name} ran out of memory during the start; "
            "if another program shares it, lower --mem-fraction-static."
        ) from None


class TorchExecutor:
    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        plan: Plan,
        settings: Settings,
        device: Device,
        heartbeat: NDArray[np.uint64],
    ) -> None:
        check_ops(program)
        self.plan, self._device, self._heartbeat = plan, device, heartbeat
        kit = choose_toolkit(settings, program, device.hardware.on_gpu, plan.graph_rows)
        attention = program.attentions[0]
        key_bytes = plan.kv.key_dim * KV_ELEMENT_BYTES[program.dtype]  # FP8 is widened for use
        tiling = Tiling.choose(attention.q.heads // plan.kv.heads, key_bytes, kit.invariant)
        self.state = State(plan, device.place)
        self.cache = Cache(plan, self.state.pages, tiling, attention.out.head_dim)
        self._seats = Seats(plan, self.state, tiling)
        if kit.attention_backend == "flashinfer":
            use_flashinfer(kit, program, plan.kv, self._seats.pages, device.place)
        lowering = Lowering(program, checkpoint, plan, kit, self.state, self.cache)
        self._calls, self._kit = lowering.lower(heartbeat), kit
        self._logits = lowering.read(program.logits)

        def shape(rows: int) -> Shape:  # enough for any step of so many rows, all in narrow tiles
            tiles = rows * -(-tiling.group // tiling.narrow)
            return Shape(rows, rows, tiles, 0, min(rows, plan.logit_rows))

        words = partial(torch.zeros, dtype=torch.int32, device=device.place)
        self._inputs = words(batch_words(shape(plan.step_rows)) + 16 + 3 * PATCHES)
        self._masks = words(plan.logit_rows, -(-plan.vocab.config_size // 32))
        self._mask_rows, self._tokens = words(plan.logit_rows), words(plan.logit_rows)
        self._scores = torch.zeros(plan.logit_rows, SCORE_WIDTH, device=device.place)
        self._warm_up()
        self._graphs = {shape(rows): self._capture(shape(rows)) for rows in plan.graph_rows}
        self._running: tuple[Step, Layout, Batch, list[Any]] | None = None
        graphs = f"graphs up to {plan.graph_rows[-1]} rows" if self._graphs else "no graphs"
        self.description = f"{device.name}, torch, {kit.attention_backend} attention, {graphs}"

    def forward(self, step: Step) -> None:
        if self._running:
            raise ValueError("the last step has not been sampled")
        rows = sum(run.rows for run in step.runs)
        bucket = next((shape for shape in self._graphs if shape.rows >= rows), None)
        layout = self._seats.lay_out(step, bucket)
        began = self._device.mark()
        self._send(layout)
        if bucket:
            batch, replay = self._graphs[bucket]
            replay()
        else:
            batch = Batch.view(
                self._inputs, layout.shape, [*map(Span._make, layout.spans.tolist())]
            )
            self._run(batch)
        self._running = step, layout, batch, [began, self._device.mark()]

    def sample(self, masks: Masks) -> Callable[[], Outcome]:
        assert self._running, "no step has been started"
        (step, layout, batch, marks), self._running = self._running, None
        device, ends = self._device, np.cumsum([run.logit_rows for run in step.runs])
        count = int(ends[-1])
        marks.append(device.mark())
        if masks := {index: mask for index, mask in masks.items() if step.runs[index].sample}:
            if any(mask.shape != self._masks.shape[1:] for mask in masks.values()):
                raise ValueError("a mask does not have one bit for each token")
            mask_rows = np.full(count, -1, np.int32)
            mask_rows[ends[list(masks)] - 1] = np.arange(len(masks))
            device.upload(self._mask_rows, mask_rows)
            device.upload(self._masks.view(-1), np.concatenate(list(masks.values())))
        if count:
            self._draw(batch.draws[:count], bool(masks))
        faults, tokens = device.download(batch.faults), device.download(self._tokens[:count])
        scores = device.download(self._scores[: count if any(layout.logprobs) else 0])
        marks.append(device.mark())
        return partial(self._outcome, step, layout, marks, faults, tokens, scores)

    def close(self) -> None:
        device = self._device
        device.drain()
        vars(self).clear()
        device.drain()

    def _send(self, layout: Layout) -> None:
        """The batch and the changes to the seats go up together."""
        for seat in layout.cleared:
            self.state.words[seat, self.state.counts_at :].zero_()
        for start in range(0, len(layout.patches) or 1, PATCHES):
            patches = layout.patches[start : start + PATCHES]
            self._device.upload(self._inputs, np.concatenate([layout.words, patches.T.ravel()]))
            if len(patches):
                seats, columns, values = self._inputs[len(layout.words) :][: patches.size].chunk(3)
                self.state.words[seats, columns] = values

    def _run(self, batch: Batch) -> None:
        for call in self._calls:
            call(batch)
            self._heartbeat += 1

    def _draw(self, draws: Tensor, masked: bool) -> None:
        self._kit.sample(
            self._tokens,
            self._scores,
            self._logits,
            draws,
            self._mask_rows if masked else None,
            self._masks,
            self.plan.vocab.tokenizer_size,
            self.state,
        )

    def _blank(self, shape: Shape, spans: list[Span] | None) -> Batch:
        self._device.upload(self._inputs, self._seats.padding(shape))
        return Batch.view(self._inputs, shape, spans)

    def _warm_up(self) -> None:
        """Compiles every kernel, FlashInfer's too, on a batch that is all padding."""
        shape = Shape(rows=1, short_rows=1, narrow_tiles=1, wide_tiles=1, draws=1)
        batch = self._blank(shape, [Span(seat=0, first=0, rows=1, plain=1, start=0)])
        self._run(batch)
        for masked in (False, True):
            self._draw(batch.draws, masked)
        if self._device.hardware.on_gpu:  # Products have other tiles for many rows.
            largest = shape._replace(rows=self.plan.step_rows, draws=self.plan.logit_rows)
            self._run(self._blank(largest, []))

    def _capture(self, shape: Shape) -> tuple[Batch, Callable[[], None]]:
        batch = self._blank(shape, None)
        return batch, self._device.capture(partial(self._run, batch))

    def _outcome(
        self,
        step: Step,
        layout: Layout,
        marks: list[Any],
        faults: Tensor,
        tokens: Tensor,
        scores: Tensor,
    ) -> Outcome:
        # Any wait for the masks, between the two phases, is no work of the device.
        seconds = self._device.seconds(*marks[2:]) + self._device.seconds(*marks[:2])
        self._heartbeat += 1
        faulty, drawn, rows = faults.numpy(), iter(tokens.tolist()), scores.numpy()
        any_faulty, results, at = faulty.any(), [], 0
        for run, first, wanted in zip(step.runs, layout.firsts, layout.logprobs, strict=True):
            own = list(islice(drawn, run.logit_rows))
            if FAULT in own or (any_faulty and faulty[first : first + run.rows].any()):
                results.append(Result(fault=NOT_FINITE))
            else:
                read = (
                    [self._score(row, wanted) for row in rows[at : at + len(own)]] if wanted else []
                )
                results.append(Result(own[run.scored :], read[run.scored :], read[: run.scored]))
            at += len(own)
        return Outcome(results, seconds)

    def _score(self, row: NDArray[np.float32], wanted: Logprobs) -> Score:
        top = min(wanted.top, self.plan.vocab.config_size)
        ids, logprobs = row[TOP_IDS:][:top].astype(int).tolist(), row[TOP_SCORES:][:top].tolist()
        named = row[NAMED_SCORES:][: len(wanted.token_ids)].tolist()
        return Score(float(row[0]), list(zip(ids, logprobs, strict=True)), named)
