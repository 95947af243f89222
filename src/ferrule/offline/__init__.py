"""`ferrule.Engine`: the model as Python calls, with no HTTP server."""
