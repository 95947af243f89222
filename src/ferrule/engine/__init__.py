"""The engine that users call: parsing, worker supervision and replay."""
