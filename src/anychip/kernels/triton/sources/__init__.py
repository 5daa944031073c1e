"""The kernels' Triton source. Unlike the rest of the package, these modules import Triton.

A lower-case parameter is a buffer, `None` when the site has none, or a size, which may arrive as a constant.
"""
