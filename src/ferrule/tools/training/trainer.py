"""Distils the target into the draft, on a schedule that follows the clock."""

import io
import math
import pickle
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ferrule.tools.training.acceptance import HeldOut
from ferrule.tools.training.batches import TrainBatch, groups, make_batch
from ferrule.tools.training.budget import SAVES, Budget
from ferrule.tools.training.folder import FORMAT_VERSION, check_version
from ferrule.tools.training.network import Network
from ferrule.tools.training.shards import Example
from ferrule.tools.training.soap import Soap
from ferrule.tools.training.start import Moments, initialize, step_sizes
from ferrule.utils.errors import StartError
from ferrule.utils.files import write_whole

RATE = 0.05  # over the root of the hidden size
WARM_UP_STEPS = 16
STEADY_SHARE = 0.3  # of the time; then the rate falls in a line to zero
ONE_DEPTH_SHARE = 0.6  # of the time; then the draft also learns from its own states
DEPTH_WEIGHTS = (1.0, 0.6)
REGRESSION_WEIGHT = 3.0
NOISE = 0.08  # of a state's spread
LONGEST_GAP = 2048
MOMENT_BATCHES = 24
MEASUREMENTS = 5


class Trainer:
    def __init__(
        self, network: Network, head: Tensor, ranked: Tensor, examples: list[Example], seed: int
    ) -> None:
        """`ranked` is the token map, most frequent first."""
        self._network, self._head, self._ranked, self._examples = network, head, ranked, examples
        self._seed, self._rng, self._generator = seed, Random(seed), torch.Generator()
        # A step of the optimizer costs as much as about half of `hidden` rows.
        self._batch_rows = 2 * network.hidden
        sample = groups(self._rng.sample(examples, len(examples)), self._batch_rows)
        batches = (make_batch(group, head.device) for group in islice(sample, MOMENT_BATCHES))
        moments = Moments.measure(network.embedding, batches)
        initialize(network, moments, self._generator.manual_seed(seed))
        self._whitener, self._noise = moments.whitener(), NOISE * moments.spreads[1]
        self._optimizer = Soap(dict(network.named_parameters()), step_sizes(moments))

    def run(self, total_s: float, held_out: HeldOut, checkpoint: Path) -> None:
        budget = Budget(total_s, self._resume(checkpoint) if checkpoint.exists() else 0.0)
        seed = (self._seed + self._optimizer.steps) % 2**63
        self._rng.seed(seed)
        self._generator.manual_seed(seed)
        print(f"Held out, at step {self._optimizer.steps}: {held_out.measure(self._network)}")
        supply, rows = sum(example.scored for example in self._examples), 0
        for group in groups(self._epochs(), self._batch_rows):
            if budget.share == 1:
                return
            loss = self._step(self._augment(make_batch(group, self._head.device)), budget.share)
            rows += sum(example.scored for example in group)
            budget.tick()
            budget.report("Training", rows, f"{rows / supply:.1f} passes, loss {loss:.3f}")
            if budget.passed(SAVES) or budget.share == 1:
                self._save(checkpoint, budget.spent_s)
            if budget.passed(MEASUREMENTS) or budget.share == 1:
                measured = held_out.measure(self._network)
                print(f"Held out, at step {self._optimizer.steps}: {measured}", flush=True)

    def _epochs(self) -> Iterator[Example]:
        while True:
            yield from self._rng.sample(self._examples, len(self._examples))

    def _augment(self, batch: TrainBatch) -> TrainBatch:
        """Adds noise against overfitting, and gaps in the positions that stand for long prompts."""
        positions = batch.positions.clone()
        for own in positions.split(batch.lengths):
            if self._rng.random() < 0.5:
                own[self._rng.randint(0, len(own) // 2) :] += self._rng.randrange(LONGEST_GAP)
        noise = torch.randn(batch.before.shape, generator=self._generator).to(batch.before)
        return replace(batch, positions=positions, before=batch.before + self._noise * noise)

    def _step(self, batch: TrainBatch, share: float) -> float:
        """Gives the loss at the first depth."""
        head = self._head[self._candidate_tokens(batch)]
        teacher = (batch.wanted @ head.T).softmax(1)
        weights = DEPTH_WEIGHTS[: 1 if share < ONE_DEPTH_SHARE else None]
        losses = []
        for depth, states in enumerate(self._network.unroll(batch, len(weights))):
            error = ((states - batch.wanted) @ self._whitener).square().sum(1)
            token_loss = cross_entropy(states @ head.T, teacher, reduction="none")
            row_losses = token_loss + REGRESSION_WEIGHT * error
            losses.append((row_losses * (batch.ranks >= depth)).mean())
        total = torch.stack(losses) @ head.new_tensor(weights) / sum(weights)
        if not math.isfinite(total.item()):
            raise StartError("The loss is not finite; run again to go on from the last checkpoint.")
        torch.autograd.backward(total)
        warm_up = min(1, (self._optimizer.steps + 1) / WARM_UP_STEPS)
        decay = min(1, (1 - share) / (1 - STEADY_SHARE))
        self._optimizer.step(RATE / self._network.hidden**0.5 * warm_up * decay)
        return losses[0].item()

    def _candidate_tokens(self, batch: TrainBatch) -> Tensor:
        """The tokens that both softmaxes run over: frequent ones, the batch's, and some others.

        The whole head would cost many times as much as the layer.
        """
        hidden, ranked = self._network.hidden, self._ranked
        sampled = torch.randint(len(ranked), [hidden], generator=self._generator).to(ranked)
        parts = [ranked[: 3 * hidden], batch.tokens, ranked[sampled]]
        candidates: Tensor = torch.cat(parts).unique()
        return candidates

    def _save(self, path: Path, spent_s: float) -> None:
        saved = {
            "ferrule_format_version": FORMAT_VERSION,
            "seconds": spent_s,
            "steps": self._optimizer.steps,
            "weights": self._network.state_dict(),
            "optimizer": self._optimizer.state,
        }
        torch.save(saved, data := io.BytesIO())
        write_whole(path, data.getbuffer())

    def _resume(self, path: Path) -> float:
        try:
            saved = torch.load(path, self._head.device, weights_only=True)
            check_version(path, saved["ferrule_format_version"])
            self._network.load_state_dict(saved["weights"])
            self._optimizer.steps, self._optimizer.state = saved["steps"], saved["optimizer"]
            return float(saved["seconds"])
        except (OSError, EOFError, RuntimeError, LookupError, ValueError, pickle.PickleError):
            raise StartError(f"{path} is cut off or damaged; delete it to train anew.") from None
