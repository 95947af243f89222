"""The time that a phase may take, summed over all the runs that work on it."""

from time import monotonic

PROGRESS_INTERVAL_S = 30.0
SAVES = 20
"""An interruption costs at most one part in so many of a phase."""


class Budget:
    def __init__(self, total_s: float, spent_s: float = 0.0) -> None:
        self.total_s = total_s
        self.spent_s = self._resumed_s = spent_s
        self._last_s = spent_s
        self._began = monotonic()

    @property
    def share(self) -> float:
        return min(1.0, self.spent_s / self.total_s)

    def tick(self) -> None:
        """Reads the clock. Nothing else here does."""
        self._last_s = self.spent_s
        self.spent_s = self._resumed_s + monotonic() - self._began

    def passed(self, parts: float) -> bool:
        """Whether the last tick ended one of so many equal parts of the time."""
        return self._last_s * parts // self.total_s < self.spent_s * parts // self.total_s

    def report(self, doing: str, done: int, detail: str) -> None:
        """Prints a line now and then. `done` counts the tokens of this run."""
        if self.passed(max(4, self.total_s // PROGRESS_INTERVAL_S)):
            rate = done / (self.spent_s - self._resumed_s)
            left = max(0, self.total_s - self.spent_s) / 60
            line = f"{doing} {self.share:4.0%}, {left:.1f} min left: {rate:,.0f} tokens/s, {detail}"
            print(line, flush=True)
