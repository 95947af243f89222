"""How many rows a step gives to background work, so that interactive requests hardly notice it."""

UNLIMITED = 1 << 30

MOST_SLOWDOWN = 2
"""Background rows may make a step of interactive decoders take this many times as long."""

MEASURE_EVERY = 32
"""One in so many of those steps has no background row, which shows how long they take alone."""


class BackgroundBudget:
    """What a row costs beside decoders differs widely among machines, so it is found by trial."""

    def __init__(self) -> None:
        self.allowance = 1  # rows of each attention group, beside interactive decoders
        self._alone_s = 0.0
        self._until_measure = 0  # steps

    def rows(self, first_token_due: bool, decoding: bool) -> int:
        """For the next step, given what the interactive sequences are doing."""
        if first_token_due:
            self._until_measure = 0  # There will be more decoders.
            return 0
        if not decoding:
            return UNLIMITED
        return self.allowance if self._until_measure else 0

    def built(self) -> None:
        """A step beside interactive decoders has been built with `rows`."""
        self._until_measure = (self._until_measure - 1) % MEASURE_EVERY

    def record(self, background_rows: int, seconds: float) -> None:
        """Learn from such a step."""
        if not background_rows:
            self._alone_s = seconds
        elif seconds > MOST_SLOWDOWN * self._alone_s:
            self.allowance = max(1, min(self.allowance, background_rows) * 3 // 4)
        elif background_rows >= self.allowance:
            self.allowance += 1 + self.allowance // 8
