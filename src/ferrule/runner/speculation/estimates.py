"""What speculation measures as it runs: the time of a step, and the acceptance rate."""

import math
from collections import deque

import numpy as np

from ferrule.runner.speculation.tree import Node

LEARNED_ROWS = 64
SETTLED, UPDATE_EVERY = 32, 8  # in records

# The filter's variances, in the logarithm of a step's seconds. A noise of 4e-3 is 6% of a step.
_SIZES = np.log1p(np.arange(LEARNED_ROWS + 1))
_SHAPE = 0.1 * np.outer(_SIZES, _SIZES) + 0.02 * np.exp(-abs(_SIZES[:, None] - _SIZES))
_DRIFT = 1e-3 + 1e-4 * _SHAPE
_NOISE = 4e-3


class StepCost:
    """Seconds for a step of so many rows: a line, and a Kalman filter for the errors from it.

    The errors of nearby sizes are alike, so one size tells of the others. All drift together with
    the context's length and the machine's load, while the shape is that of the kernels' tiles.
    """

    def __init__(self, knee: int, seconds: float) -> None:
        """`knee` rows are expected to take as long as reading the weights does."""
        self._knee = knee
        self._errors = np.full(LEARNED_ROWS + 1, math.log(seconds))
        self._factors: list[float] = np.exp(self._errors).tolist()
        self._covariance = _SHAPE + 1
        self._records = self._last_rows = 0

    def __call__(self, rows: float) -> float:
        return self._factors[min(round(rows), LEARNED_ROWS)] * (1 + rows / self._knee)

    def record(self, rows: int, seconds: float) -> None:
        """An update takes time too, so most that would only confirm the last are left out."""
        self._records += 1
        confirms = rows == self._last_rows and abs(seconds / self(rows) - 1) < 0.25
        if confirms and self._records > SETTLED and self._records % UPDATE_EVERY:
            return
        self._last_rows = rows
        surprise = math.log(max(seconds, 1e-9) / self(rows))
        if self._records <= 2:  # The first steps run cold, and tell nothing of the shape.
            self._errors += surprise
        else:
            self._covariance += _DRIFT
            column = self._covariance[min(rows, LEARNED_ROWS)]
            variance = column[min(rows, LEARNED_ROWS)] + _NOISE
            most = 3 * math.sqrt(variance)  # so that a pause of the process does little harm
            self._errors += column * (max(-most, min(surprise, most)) / variance)
            self._covariance -= column[:, None] * (column / variance)
        self._factors = np.exp(self._errors).tolist()


class Acceptance:
    """Turns a proposer's confidence into the chance that the model agrees."""

    BINS = 16
    PRIOR = 4  # the proposer's own confidence weighs as much as this many trials
    MEMORY = 0.99  # a bin remembers about its last 100 trials

    def __init__(self) -> None:
        self._trials = [0.0] * (2 * self.BINS)
        self._hits = [0.0] * (2 * self.BINS)
        self._best = deque([0.3, 0.5, 0.7, 0.9], maxlen=48)  # of the first child of recent nodes

    def chance(self, confidence: float, index: int) -> float:
        """`index` is the draft token's rank among its siblings, best first."""
        at = self._bin(confidence, index)
        return min(1, (self._hits[at] + self.PRIOR * confidence) / (self._trials[at] + self.PRIOR))

    def record(self, node: Node, token: int) -> None:
        """The model put `token` after `node`. Unverified children are counted too."""
        for index, child in enumerate(node.children):
            at = self._bin(child.confidence, index)
            self._trials[at] = self.MEMORY * self._trials[at] + 1
            self._hits[at] = self.MEMORY * self._hits[at] + (child.token == token)
        self._best.append(self.chance(node.children[0].confidence, 0) if node.children else 0)

    def expected_gain(self, chance: float, row_cost: float) -> float:
        """The tokens that drafting after a node should gain, when a row costs `row_cost` tokens."""
        gains = [gain for best in self._best if best and (gain := chance * best - row_cost) > 0]
        return sum(gains) / len(self._best)

    def _bin(self, confidence: float, index: int) -> int:
        return min(int(confidence * self.BINS), self.BINS - 1) + self.BINS * (index > 0)
