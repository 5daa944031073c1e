"""The ops that kernels implement, one in each file: what it computes, in PyTorch, and what its kernels are offered.

`base` has what they are written with. Any `Operator` that a file here defines is found by `base.registry`.
"""
