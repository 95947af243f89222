"""The formats of bodies and replies, with no HTTP.

To add one, subclass `base.Dialect` in a package here, and give it a row in `api/routes.py`.
"""
