"""MLIR to `.vmfb`: named passes, generated kernels, targets and the compile cache."""
