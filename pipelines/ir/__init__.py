"""Thin conveniences over the MLIR bindings, shared by the passes and the kernels."""
