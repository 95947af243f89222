"""From the worker's tokens to what a client reads."""
