"""The time that chat templates see. Many of them write today's date into the prompt."""

import time
from contextvars import ContextVar

fixed_time: ContextVar[float | None] = ContextVar("fixed_time", default=None)
"""A batch job sets it, so that a row has the same prompt on whichever day it runs."""


def strftime_now(pattern: str) -> str:
    return time.strftime(pattern, time.localtime(fixed_time.get()))
