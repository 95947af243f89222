"""What a rank does for each control.

To add a control, add its struct to `Control` in protocol/executor.py and its case here.
"""

from typing import Any, assert_never

from ferrule.protocol.executor import Control, DeviceBackend
from ferrule.protocol.step import Resize


def apply_control(control: Control, backends: list[DeviceBackend]) -> Any:
    """Runs on each rank, with its back ends for the target and then any draft.

    The result may have to travel as msgpack. Raise ControlError to refuse the control.
    """
    match control:
        case Resize():
            return all(backend.resize(control) for backend in backends)
        case _:
            assert_never(control)
