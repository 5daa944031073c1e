"""Kernels: the sites that they implement, the registry in which they are found, and their tuning."""

from anychip.kernels import gemv_site, lora_sites
from anychip.kernels.registry import bands, candidates, offer, version

__all__ = ["bands", "candidates", "gemv_site", "lora_sites", "offer", "version"]
