"""Shows how far the loading of weights has come."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

logger = logging.getLogger("ferrule")
T = TypeVar("T")

LOG_INTERVAL_S = 2.0


def loading(items: Sequence[T], heartbeat: NDArray[np.uint64]) -> Iterator[T]:
    """Yields the items: under a bar on a terminal, else with a log line now and then.

    Each item advances the heartbeat, so that the watchdog does not take a long load for a stall.
    """
    has_bar = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    shown = time.monotonic()
    for done, item in enumerate(tqdm(items, "Loading weights", leave=False) if has_bar else items):
        heartbeat += 1
        if not has_bar and time.monotonic() - shown > LOG_INTERVAL_S:
            logger.info("Loading weights: %d%%", 100 * done // len(items))
            shown = time.monotonic()
        yield item
