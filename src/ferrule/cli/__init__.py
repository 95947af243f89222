"""The `ferrule` command: one file a command, and the parser that they share."""
