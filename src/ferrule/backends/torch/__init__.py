"""The torch executor, for CUDA and ROCm GPUs. Tests also run it on torch's CPU device."""
