"""The process that is sglang-router. Its parent writes the router's arguments to its input."""

import pickle
import sys

from ferrule.utils.system import die_with_parent

if __name__ == "__main__":
    arguments = pickle.load(sys.stdin.buffer)
    die_with_parent()
    from sglang_router.launch_router import launch_router

    try:
        launch_router(arguments)
    except Exception:
        sys.exit(1)  # it has logged the cause
