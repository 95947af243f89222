"""The Service: the running model that HTTP and the offline Engine share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule.core.messages import Load
from ferrule.core.plan import Plan
from ferrule.core.settings import Settings
from ferrule.frontend.jobs import Job, Latency, Stats
from ferrule.frontend.stream import Stream

if TYPE_CHECKING:
    from ferrule.text.template import ChatTemplate
    from ferrule.text.tokenizer import Tokenizer


class Service:
    """`service = Service(settings)`, then `await service.start()`, and at last `shutdown()`.

    From `start` on, use it on that event loop's thread only.
    """

    settings: Settings
    folder: Path
    config: dict[str, Any]  # config.json, with the overrides
    generation_config: dict[str, Any]  # generation_config.json, or empty
    end_tokens: frozenset[int]  # every end token that the model's files list
    tokenizer: "Tokenizer | None"  # None with --skip-tokenizer-init
    template: "ChatTemplate | None"  # None if the model has none
    plan: Plan  # from `start` on; a restarted worker may bring another
    backend: str  # from `start` on
    load: Load
    stats: Stats
    observe: Callable[[Latency, float], None]  # replace it to be told each latency, in seconds

    def __init__(self, settings: Settings) -> None:
        """Spawn the worker, fetch the model and load its tokenizer. Blocks; raises StartError.

        The worker loads weights from here on, so do other slow things between this and `start`.
        """
        raise NotImplementedError

    async def start(self) -> None:
        """Wait for the worker and warm it up. Raises StartError, and then leaves no process."""
        raise NotImplementedError

    def submit(self, jobs: list[Job]) -> Stream:
        """Start all of the jobs, or none: raises Overloaded, BadRequest or Unavailable."""
        raise NotImplementedError

    def abort(self, request_id: str | None) -> None:
        """End a request's sequences, or with None all sequences, with Finish "abort"."""
        raise NotImplementedError

    def flush_cache(self) -> bool:
        """Forget the cached prefixes. Refused, with False, while sequences run or wait."""
        raise NotImplementedError

    @property
    def healthy(self) -> bool:
        """False while the worker is down or stalled, and while draining. True when only busy."""
        raise NotImplementedError

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new jobs, and wait for the rest to end. Past the timeout, abort them."""
        raise NotImplementedError

    async def failure(self) -> str:
        """Wait until the worker cannot be started again, and say why. The Service is then done."""
        raise NotImplementedError

    def shutdown(self) -> None:
        """Abort everything and end the worker. Safe before `start`, and safe to repeat."""
        raise NotImplementedError
