"""What the worker needs from an executor."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.core.plan import Plan
from ferrule.core.step import Outcome, Step

Masks = dict[int, NDArray[np.int32]]
"""For each constrained run, by its index in Step.runs: one bit a token id, set if allowed.

Token t is bit t % 32 of word t // 32, and there are ceil(vocab.config_size / 32) words. An array
must stay unchanged until the step's outcome has been read.
"""

NOT_FINITE = "The model's values are not finite for this request, or no token is allowed."


class Executor(Protocol):
    """Calls go forward, sample, forward, sample. None waits, and work is done in that order."""

    plan: Plan
    description: str  # for the start-up log

    def forward(self, step: Step) -> None:
        """Check the step against the plan and start computing its logits."""

    def sample(self, masks: Masks) -> Callable[[], Outcome]:
        """Start sampling the step last given to `forward`. Call the result to wait for it.

        Each result is called once, in the order of the steps.
        """

    def close(self) -> None:
        """Wait for work in flight and free everything."""
