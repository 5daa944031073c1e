"""Passes that replace a pattern of PyTorch ops by one of our ops."""
