"""A PyTorch module to a `Program`: export, decompositions, and PyTorch's own answers to check against."""
