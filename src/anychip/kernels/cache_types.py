"""Sites of a KV cache that may hold floats or fp8. A GPU launches kernels for both types, one with an empty grid."""

from collections.abc import Mapping
from typing import Any, TypeVar

from anychip.core.fp8_cache import IN_FP8
from anychip.core.records import replace
from anychip.kernels.sites import PagedAttention, PageStore, Site

_S = TypeVar("_S", PageStore, PagedAttention)


def by_type(site: _S, _: object = None) -> list[_S]:
    """A copy of the site for each type that it serves. `inspect` shows the kernel of the last."""
    return [replace(site, cache="fp8"), replace(site, cache="float")] if site.cache == "either" else [site]


def in_stages(site: PagedAttention, _: object = None) -> list[PagedAttention]:
    """A GPU's launches for paged attention."""
    return [replace(each, stage=stage) for each in by_type(site) for stage in ("parts", "join", "spans")]


def serves(site: Site | None, sizes: Mapping[str, Any]) -> Any:
    """0 if a call of these sizes has another type of cache than the site, and otherwise 1. It takes symbols too."""
    if not isinstance(site, PageStore | PagedAttention) or site.cache == "either":
        return 1
    is_fp8 = (sizes["fp8"] > IN_FP8 - 1) - (sizes["fp8"] > IN_FP8)
    return is_fp8 if site.cache == "fp8" else 1 - is_fp8
