"""Decides what each step computes. No I/O, clock, tensor or thread lives here."""
