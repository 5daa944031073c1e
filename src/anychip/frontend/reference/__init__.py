"""PyTorch's own answers, which compiled code is checked against."""
