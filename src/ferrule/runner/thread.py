"""A thread for the model runner's blocking work, so that the worker's loop can schedule ahead."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from ferrule.protocol.executor import ControlError

T = TypeVar("T")


class RunnerThread:
    """Runs calls in order. Once one has failed, all later ones fail with its error.

    A failed step leaves the KV cache in an unknown state. A ControlError does not, so it fails
    only its own call.
    """

    def __init__(self, enter_thread: Callable[[], None]) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = Thread(target=self._serve, name="executor", daemon=True)
        self._thread.start()
        self.submit(enter_thread)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        """Waits for the calls that were submitted."""
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        failure: BaseException | None = None
        for call, future in iter(self._calls.get, None):
            try:
                if failure:
                    raise failure
                future.set_result(call())
            except ControlError as error:
                future.set_exception(error)
            except BaseException as error:  # which includes a panic in a Rust library
                future.set_exception(failure := error)
