"""Speculative decoding: drafters guess a tree of tokens, and one step of the model verifies it."""
