"""Tools that measure an engine."""
