"""Weights in NumPy alone: their derivations from a checkpoint, their layouts and their quantized forms."""
