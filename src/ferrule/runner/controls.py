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
    LoadWeights,
    Prepare,
    ReleaseMemory,
    UnloadAdapter,
)
from ferrule.protocol.executor import ControlError, LoadedAdapters
from ferrule.protocol.step import Resize
from ferrule.runner.rank_model import RankModel
from ferrule.utils.errors import StartError


class RankControls:
    def __init__(self, model: RankModel) -> None:
        self._model = model
        self._commit: Callable[[], None] | None = None  # of the change that is prepared

    def apply(self, control: Control) -> Any:
        """The result may have to travel as msgpack. Raises ControlError to refuse the control."""
        match control:
            case Resize():
                return self._model.resize(control)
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
        """Gives the call that applies the change, and whose failure ends the rank."""
        match change:
            case LoadAdapter():
                return self._adapters().prepare(change)
            case UnloadAdapter():
                return partial(self._adapters().unload, change.adapter)
            case LoadWeights():
                return self._model.prepare(change.weights)
            case ReleaseMemory():
                return self._model.release
            case _:
                assert_never(change)

    def _adapters(self) -> LoadedAdapters:
        if not self._model.backends:
            raise ControlError("The model's memory is released; resume all of it first.")
        if not (adapters := self._model.backends[0].adapters):
            raise ControlError("The server was started without --enable-lora.")
        return adapters
