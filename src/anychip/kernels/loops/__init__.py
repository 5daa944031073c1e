"""The description of a fused loop nest, from which each kernel family generates its own code."""
