"""Runs folders of Arm's TOSA conformance suite, old and new, on any target."""
