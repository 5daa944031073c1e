"""Moved to `anychip.checkpoints.reading`."""

from anychip.checkpoints.reading import Checkpoint, source_reader, tensors

__all__ = ["Checkpoint", "source_reader", "tensors"]
