"""Makes an EAGLE draft: the target writes text and keeps its states, and one layer learns them."""
