"""Runs a model on several ranks: their processes, their rendezvous and their messages."""
