"""Shaders for Vulkan and Metal. They need only what every device has: 128 threads and 16 KB of shared memory."""

import math
from collections.abc import Callable
from typing import Any

from anychip.core.records import replace
from anychip.kernels.launch import EMPTY, Declined, Launch, decline_attention
from anychip.kernels.sites import Attention, Band, Linear, PagedAttention, PageStore, Sampling, Site
from anychip.kernels.spirv.attention import LARGEST_VALUE, flash_attention, paged_attention
from anychip.kernels.spirv.matmul import FEW_ROWS, matmul
from anychip.kernels.spirv.pages import store_pages
from anychip.kernels.spirv.sampling import sampling

_LEAST_WEIGHTS = 128 * 128
_SHADERS: dict[type, Callable[[Any], Launch]] = {
    Linear: matmul,
    Attention: flash_attention,
    PagedAttention: paged_attention,
    PageStore: store_pages,
    Sampling: sampling,
}


def offer(site: Site) -> Launch | Declined:
    if declined := _decline(site):
        return declined
    return _SHADERS[type(site)](site)


def bands(site: Site) -> list[Site]:
    if _decline(site) or not isinstance(site, Linear) or site.sizes["rows"].value:
        return [site]
    return [replace(site, band=band) for band in (Band(0, FEW_ROWS), Band(FEW_ROWS))]


def _decline(site: Site) -> Declined | None:
    if type(site) not in _SHADERS:
        return Declined("only linear layers and attention have shaders")
    if site.dtype not in ("f32", "f16", "bf16"):
        return Declined(f"the shaders take f32, f16 and bf16, not {site.dtype}")
    if any(site.sizes[name].value == 0 for name in ("rows", "batch", "queries", "keys") if name in site.sizes):
        return EMPTY
    if isinstance(site, Linear):
        if site.packing or site.gated:
            return Declined("the shader has no gate, and takes no quantized weights")
        return Declined("the matrix is too small") if site.inputs * site.outputs < _LEAST_WEIGHTS else None
    site = site.unpaged() if isinstance(site, PagedAttention) else site
    return decline_attention(site, math.inf, LARGEST_VALUE) if isinstance(site, Attention) else None
