"""Checkpoint readers and weight formats."""
