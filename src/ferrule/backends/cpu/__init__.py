"""The executor that runs on our native kernels."""
