"""Calls to a loaded module, and the arrays that go in and out."""
