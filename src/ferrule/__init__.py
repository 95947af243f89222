"""Ferrule, an LLM inference server."""

from typing import TYPE_CHECKING, Any

from ferrule.utils.errors import (
    BadRequest,
    FerruleError,
    Overloaded,
    RowsFailed,
    StartError,
    Unavailable,
)
from ferrule.utils.version import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from ferrule.offline.engine import Engine

__all__ = [
    "BadRequest",
    "Engine",
    "FerruleError",
    "Overloaded",
    "RowsFailed",
    "StartError",
    "Unavailable",
    "__version__",
]


def __getattr__(name: str) -> Any:
    """The worker and the command line import this package, and have no use for the Engine."""
    if name == "Engine":
        from ferrule.offline.engine import Engine

        return Engine
    raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
