"""Graphs evaluated in plain numpy. Nothing here shares arithmetic with the compiler."""
