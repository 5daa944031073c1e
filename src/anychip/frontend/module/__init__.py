"""The user's `nn.Module`: private copies of it, its methods, its tensors, and how its arguments nest."""
