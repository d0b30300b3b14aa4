"""Shaders written for one kind of op."""
