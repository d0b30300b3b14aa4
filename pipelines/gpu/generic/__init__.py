"""Shaders for any `linalg` op, one element or a few to a thread."""
