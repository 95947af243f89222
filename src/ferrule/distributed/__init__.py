"""Several ranks as one runner: their processes, their meeting, and what passes between them."""
