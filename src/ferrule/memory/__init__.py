"""The memory behind KV pools, and the budget that several models share."""
