"""What ops are written with: the `Operator` class, its schema, its requests to kernels, and PyTorch's names."""
