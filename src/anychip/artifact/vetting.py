"""Moved to `anychip.checkpoints.vetting`."""

from anychip.checkpoints.vetting import check_folder, check_tensors

__all__ = ["check_folder", "check_tensors"]
