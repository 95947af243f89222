"""Puts a load on any OpenAI-compatible server, and measures what comes back."""
