"""What a rank does for each control.

To add a control, add its struct to protocol/controls.py and its case here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, assert_never

from ferrule.protocol.controls import (
    Change,
    Conclude,
    Control,
    LoadAdapter,
    Prepare,
    UnloadAdapter,
)
from ferrule.protocol.executor import ControlError, DeviceBackend
from ferrule.protocol.step import Resize
from ferrule.utils.errors import StartError


class RankControls:
    def __init__(self, backends: list[DeviceBackend]) -> None:
        """`backends` are the rank's own, for the target and then any draft."""
        self._backends = backends
        self._commit: Callable[[], None] | None = None  # of the change that is prepared

    def apply(self, control: Control) -> Any:
        """The result may have to travel as msgpack. Raises ControlError to refuse the control."""
        match control:
            case Resize():
                return all(backend.resize(control) for backend in self._backends)
            case Prepare(change):
                self._commit = None
                try:
                    self._commit = self._prepare(change)
                except StartError as error:  # The readers of files raise it.
                    raise ControlError(str(error)) from None
                except MemoryError:
                    raise ControlError("There is too little memory.") from None
            case Conclude():
                commit, self._commit = self._commit, None
                if commit and control.commit:
                    commit()
            case _:
                assert_never(control)
        return None

    def _prepare(self, change: Change) -> Callable[[], None]:
        """Gives the call that applies the change, which must not fail."""
        if not (adapters := self._backends[0].adapters):
            raise ControlError("The server was started without --enable-lora.")
        match change:
            case LoadAdapter():
                return adapters.prepare(change)
            case UnloadAdapter():
                return partial(adapters.unload, change.adapter)
            case _:
                assert_never(change)
