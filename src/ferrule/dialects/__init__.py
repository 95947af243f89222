"""The formats of bodies and replies, with no HTTP. To add one, subclass `base.Dialect`."""
