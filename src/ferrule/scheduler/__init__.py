"""Decides what each step computes. Pure Python: no I/O, clock, tensor or thread."""
