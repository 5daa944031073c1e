"""Kernels for CPUs, written once in MLIR's vector dialect for every vector width. Each op has a file."""
