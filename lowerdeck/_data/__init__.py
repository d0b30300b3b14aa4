"""Inputs and results: in files, as pictures, or random."""
