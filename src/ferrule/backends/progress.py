"""Shows how far the loading of weights has come."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("ferrule")
T = TypeVar("T")

LOG_INTERVAL_S = 2.0


def loading(items: Sequence[T], heartbeat: NDArray[np.uint64]) -> Iterator[T]:
    """Yields the items: under a bar on a terminal, else with a log line now and then."""
    bar = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    shown = time.monotonic()
    for done, item in enumerate(items):
        heartbeat += 1
        if not bar and time.monotonic() - shown > LOG_INTERVAL_S:
            logger.info("Loading weights: %d%%", 100 * done // len(items))
            shown = time.monotonic()
        if bar:
            filled = 30 * done // len(items)
            sys.stderr.write(f"\rLoading weights {'#' * filled:.<30} {done / len(items):4.0%}")
        yield item
    if bar:
        sys.stderr.write("\r\033[K")
