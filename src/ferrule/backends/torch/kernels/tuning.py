"""What differs between NVIDIA's and AMD's GPUs, as far as the kernels care.

No kernel assumes a warp's size, and none asks for more than 16 warps: 1,024 threads on AMD.
"""

import torch


def stages(wanted: int) -> int:
    """How many loads a loop keeps in flight. AMD's have 64 KiB of shared memory, not 99 or more."""
    return min(wanted, 2) if torch.version.hip else wanted
