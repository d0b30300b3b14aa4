"""Timing a model, and its ops."""
