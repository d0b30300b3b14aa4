"""Model files to validated graphs, and graphs to MLIR. Only the emitters import the compiler."""
