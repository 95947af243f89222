"""KV between servers: the frames, and what carries the pages."""
