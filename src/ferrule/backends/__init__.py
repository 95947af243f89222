"""Executors: they run a program over a step."""
