"""From a client's input to the requests that the worker takes."""
