"""Bounds on what a TOSA file may declare. Past one, the refusal comes before any allocation."""

# The specification's own bounds, at level "none".
MAX_RANK = 32
# Level 8K, to which Arm's tools and conformance suite hold JSON and binary files.
LEVEL_MAX_RANK = 6
MAX_NESTING = 64
# Kernels and windows index with 32 bits.
MAX_ELEMENTS = 2**31 - 1
# A subgraph is built once for each use, which a small file can make exponentially many.
MAX_SUBGRAPH_USES = 64
MAX_JSON_DEPTH = 32
CONVERTER_SECONDS = 600
