"""What surrounds serving: benchmarks, profiles, token counts and the training of drafts."""
