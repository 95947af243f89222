"""Pictures, from a client's bytes to the tiles that a vision tower takes."""
