"""How many rows a step gives to prefill, so that streams stay smooth."""

from collections import deque
from statistics import median_high

from ferrule.protocol.plan import Plan

STEP_SECONDS = 0.25  # a chosen bound on the pause that a prompt causes in others' streams
MIN_ROWS = 64  # a smaller chunk costs little less, since the weights are read either way

# Attention doubles a row's cost at about this position: by operation count, 3,000 in a model of
# 135M parameters and 5,000 in one of 360M. The measured speed corrects for other models.
DOUBLING_POSITION = 4096


def work_of(rows: int, position: int) -> float:
    """The cost of a chunk that starts at `position`, in rows at position 0."""
    return rows * (1 + (position + rows / 2) / DOUBLING_POSITION)


class PrefillBudget:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.shares_steps = False  # with the decoders of other groups
        # Work a second in recent steps. Their median ignores one in which the process was stopped.
        self._speeds: deque[float] = deque(maxlen=5)

    def record(self, prefill_work: float, decoders: int, seconds: float) -> None:
        """Learn from a step. One with little prefill shows only the cost of reading weights."""
        if prefill_work >= MIN_ROWS and seconds > 0:
            self._speeds.append((prefill_work + decoders) / seconds)

    def rows(self, decoders: int, position: int, backlog: int) -> int:
        """The prefill rows beside `decoders`, when `backlog` tokens from `position` on are due."""
        room = self._plan.max_batch_tokens - self._plan.draft_rows - decoders
        limit = min(self._plan.max_prefill_tokens, room)
        if not (decoders or self.shares_steps):
            return limit
        work = max(0.0, STEP_SECONDS * median_high(self._speeds or [0.0]) - decoders)
        base = DOUBLING_POSITION + position  # the next line solves work_of(rows, position) == work
        rows = max(MIN_ROWS, int((base**2 + 2 * DOUBLING_POSITION * work) ** 0.5 - base))
        if rows < backlog <= rows + rows // 4:
            rows = backlog  # a slightly longer step beats another for the last few tokens
        return min(rows, limit)
