"""Passes that leave only what torch-mlir and IREE compile correctly."""
