"""The routes that give a vector or a score for each input, and generate nothing."""
