"""Plans for attention to a paged KV cache."""

from typing import Any

from anychip.core.paging import PAGE, SPAN
from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import PagedAttention
from anychip.kernels.triton.attention import SMALLEST, Tiling
from anychip.kernels.triton.pages import INDICES
from anychip.kernels.triton.plan import Constant, KernelPlan
from anychip.kernels.triton.planner import register_plans

_MAX_HEAD_SIZE = 256
_PROGRAMS, _SPARE = 512, 8  # lone tokens' keys are shared among about so many programs, and no more than 64 ways


def _stages(site: PagedAttention, _: TritonChip) -> list[PagedAttention]:
    return [replace(site, stage=stage) for stage in ("parts", "join", "spans")]


@register_plans(PagedAttention, supports=[FLOATS, "window", "softcap", "stage=parts|join|spans"], split=_stages)
def plans(site: PagedAttention, _: TritonChip) -> list[KernelPlan] | Declined:
    if site.head_size > _MAX_HEAD_SIZE:
        return Declined(f"heads of up to {_MAX_HEAD_SIZE} elements are covered, not of {site.head_size}")
    if site.stage == "join":
        return [_join(site)]
    return [_attention(site, tiling) for tiling in _tilings(site)]


def _block(site: PagedAttention) -> int:
    return max(power_of_two(site.head_size), 16)


def _keys(site: PagedAttention) -> int:
    """The keys that a split-KV decode program visits at a time. "parts" and "join" must agree on it."""
    return 32 if site.dtype == "f32" or site.head_size > 128 else 64


def _tilings(site: PagedAttention) -> list[Tiling]:
    minimum = max(power_of_two(site.heads // site.kv_heads), 16)
    if site.stage == "parts":
        return [Tiling(minimum, _keys(site), 4, stages) for stages in (3, 2, 1)]
    narrow = site.dtype != "f32" and site.head_size <= 128
    tilings = [Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 2)] if narrow else [Tiling(32, 32, 4, 2)]
    return [replace(tiling, m=max(tiling.m, minimum)) for tiling in (*tilings, SMALLEST)]


def _shared(site: PagedAttention) -> dict[str, Constant]:
    heads = {"KV_HEADS": site.kv_heads, "GROUP": site.heads // site.kv_heads, "SIZE": site.head_size}
    return {**heads, "WINDOW": site.window, "PROGRAMS": _PROGRAMS, "SPARE": _SPARE, "BLOCK": _block(site)}


def _attention(site: PagedAttention, tiling: Tiling) -> KernelPlan:
    lone = site.stage == "parts"

    def shares(sizes: Sizes) -> Any:
        if lone:
            return (_PROGRAMS - 1) // (sizes["spans"] * site.kv_heads + _SPARE) + 1
        return (sizes["tokens"] > sizes["spans"]) * ceil_div(SPAN, tiling.m // (site.heads // site.kv_heads))

    def parts(sizes: Sizes) -> Any:
        return sizes["spans"] * shares(sizes) * (site.heads * (_block(site) + 4) * 4)

    buffers = {"q": site.dtype, "cache": site.dtype, **INDICES, "span_list": "i32", "out": site.dtype}
    scores = {"SCALE": float(site.scale), "SOFTCAP": float(site.softcap)}
    return KernelPlan(
        kernel="paged_attention",
        config=f"{tiling}{', keys shared out' * lone}",
        buffers={**buffers, "parts": "f32" if lone else None},
        sizes={name: site.sizes[name] for name in ("spans", "q_offset", "q_head", "q_row")},
        constants={**_shared(site), **scores, "PAGE": PAGE, "SPAN": SPAN, "M": tiling.m, "N": tiling.n},
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: sizes["spans"] * shares(sizes) * site.kv_heads,
        second_result=parts if lone else None,
    )


def _join(site: PagedAttention) -> KernelPlan:
    return KernelPlan(
        kernel="join_parts",
        config="a program for each head",
        buffers={"partials": "f32", "positions": "i32", "span_list": "i32", "out": site.dtype},
        sizes={"spans": site.sizes["spans"]},
        constants={**_shared(site), "N": _keys(site)},
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["spans"] * site.heads,
    )
