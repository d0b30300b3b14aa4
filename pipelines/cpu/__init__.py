"""The tuned path: CPU kernels written in the `vector` dialect, which IREE only translates to machine code."""
