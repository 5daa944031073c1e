"""Python that writes MLIR. The CPU kernels and the shaders are written in it."""
