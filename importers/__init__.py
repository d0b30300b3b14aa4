"""Model files to validated graphs, and graphs to MLIR. Only emitting, and reading MLIR, need the compiler."""
