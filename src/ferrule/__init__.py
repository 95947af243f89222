"""Ferrule, an LLM inference server."""
