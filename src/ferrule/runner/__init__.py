"""Runs a model and its draft on one rank."""
