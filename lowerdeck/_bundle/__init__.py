"""Bundles: artifacts with their inputs and the oracle's answers, made here and replayed on any machine."""
