"""MLIR to `.vmfb`: named passes, generated kernels and the compile cache."""
