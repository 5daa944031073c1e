"""Triton kernels for NVIDIA and AMD GPUs, compiled ahead of time on a machine that needs no GPU.

Each op has a file with its plans. The Triton functions are in `sources`, so that planning does not import Triton.
"""
