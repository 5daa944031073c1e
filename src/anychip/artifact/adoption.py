"""Moved to `anychip.checkpoints.adoption`."""

from anychip.checkpoints.adoption import adopted

__all__ = ["adopted"]
