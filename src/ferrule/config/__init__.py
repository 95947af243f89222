"""Settings: the flags, how they are read, and the layout of ranks that they ask for."""
