"""Shows how far the loading of weights has come."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("ferrule")
T = TypeVar("T")

LOG_INTERVAL_S = 2.0


def _under_bar(items: Sequence[T]) -> Iterable[T]:
    from tqdm import tqdm  # Its import would slow a start that shows no bar.

    bar: Iterable[T] = tqdm(items, "Loading weights", leave=False)
    return bar


def loading(items: Sequence[T], heartbeat: NDArray[np.uint64]) -> Iterator[T]:
    """Yields the items: under a bar on a terminal, else with a log line now and then.

    Each item advances the heartbeat, so that the watchdog does not take a long load for a stall.
    """
    has_bar = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    shown = time.monotonic()
    for done, item in enumerate(_under_bar(items) if has_bar else items):
        heartbeat += 1
        if not has_bar and time.monotonic() - shown > LOG_INTERVAL_S:
            logger.info("Loading weights: %d%%", 100 * done // len(items))
            shown = time.monotonic()
        yield item
