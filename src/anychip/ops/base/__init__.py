"""The basis of every op: the `Operator` class, its schema, its requests to kernels, and PyTorch's names."""
