"""Speculative decoding: a proposer drafts a tree of tokens, and one target pass verifies it."""
