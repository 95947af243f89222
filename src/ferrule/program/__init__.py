"""A network as a flat list of ops, and the builder that model files describe it to."""
