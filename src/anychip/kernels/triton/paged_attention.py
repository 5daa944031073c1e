"""Plans for attention to a paged KV cache."""

from typing import Any

from anychip.core.paging import PAGE, SPAN
from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, PAGED
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import PagedAttention
from anychip.kernels.triton.attention import LEANEST, MAX_HEAD_SIZE, SMALLEST, WIDE, Tiling, rdna_tilings, wide_tilings
from anychip.kernels.triton.pages import INDICES
from anychip.kernels.triton.plan import Constant, KernelPlan, is_rdna
from anychip.kernels.triton.planner import register_plans

_PROGRAMS, _SPARE = 512, 8  # lone tokens' keys are shared among about so many programs, and no more than 64 ways


def _stages(site: PagedAttention, _: TritonChip) -> list[PagedAttention]:
    return [replace(site, stage=stage) for stage in ("parts", "join", "spans")]


@register_plans(PagedAttention, supports=[FLOATS, *PAGED, "stage=parts|join|spans"], split=_stages)
def plans(site: PagedAttention, chip: TritonChip) -> list[KernelPlan] | Declined:
    if site.head_size > MAX_HEAD_SIZE:
        return Declined(f"heads of up to {MAX_HEAD_SIZE} elements are covered, not of {site.head_size}")
    if site.stage == "join":
        return [_join(site, chip)]
    return [_attention(site, tiling) for tiling in _tilings(site, chip)]


def _block(site: PagedAttention) -> int:
    return max(power_of_two(site.head_size), 16)


def _keys(site: PagedAttention, chip: TritonChip) -> int:
    """The keys that a split-KV decode program visits at a time. "parts" and "join" must agree on it."""
    if site.head_size > WIDE:
        return wide_tilings(site.dtype, chip)[0].n
    if is_rdna(chip):
        return rdna_tilings(site.dtype, site.head_size)[0].n
    return 32 if site.dtype == "f32" or site.head_size > 128 else 64


def _tilings(site: PagedAttention, chip: TritonChip) -> list[Tiling]:
    minimum, keys = max(power_of_two(site.heads // site.kv_heads), 16), _keys(site, chip)
    if site.head_size > WIDE:
        tilings = wide_tilings(site.dtype, chip)
    elif is_rdna(chip):
        tilings = rdna_tilings(site.dtype, site.head_size)
    elif site.stage == "parts":
        tilings = [Tiling(minimum, keys, 4, stages) for stages in (3, 2, 1)]
    elif site.dtype != "f32" and site.head_size <= 128:
        tilings = [Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 2)]
    else:
        tilings = [Tiling(32, 32, 4, 2)]
    tilings += [SMALLEST, *[LEANEST] * chip.is_amd] if site.head_size <= WIDE else []
    if site.stage == "parts":
        return list(dict.fromkeys(replace(tiling, m=minimum, n=keys) for tiling in tilings))
    return [replace(tiling, m=max(tiling.m, minimum)) for tiling in tilings]


def _shared(site: PagedAttention) -> dict[str, Constant]:
    heads = {"KV_HEADS": site.kv_heads, "GROUP": site.heads // site.kv_heads, "SIZE": site.head_size}
    return {**heads, "WINDOW": site.window, "PROGRAMS": _PROGRAMS, "SPARE": _SPARE, "BLOCK": _block(site)}


def _optional(site: PagedAttention) -> dict[str, str | None]:
    return {"ends": "i32" if site.ends else None, "sinks": site.dtype if site.sinks else None}


def _attention(site: PagedAttention, tiling: Tiling) -> KernelPlan:
    lone = site.stage == "parts"

    def shares(sizes: Sizes) -> Any:
        if lone:
            return (_PROGRAMS - 1) // (sizes["spans"] * site.kv_heads + _SPARE) + 1
        return (sizes["tokens"] > sizes["spans"]) * ceil_div(SPAN, tiling.m // (site.heads // site.kv_heads))

    def parts(sizes: Sizes) -> Any:
        return sizes["spans"] * shares(sizes) * (site.heads * (_block(site) + 4) * 4)

    buffers = {"q": site.dtype, "cache": site.dtype, **INDICES, "span_list": "i32", **_optional(site)}
    buffers |= {"bias": site.dtype if site.distances else None, "out": site.dtype}
    scores = {"SCALE": float(site.scale), "SOFTCAP": float(site.softcap), "DISTANCES": site.distances}
    blocks = {"M": tiling.m, "N": tiling.n, "SLICE": tiling.slice}
    return KernelPlan(
        kernel="paged_attention",
        config=f"{tiling}{', keys shared out' * lone}",
        buffers={**buffers, "parts": "f32" if lone else None},
        sizes={name: site.sizes[name] for name in ("spans", "q_offset", "q_head", "q_row")},
        constants={**_shared(site), **scores, "PAGE": PAGE, "SPAN": SPAN, **blocks},
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: sizes["spans"] * shares(sizes) * site.kv_heads,
        second_result=parts if lone else None,
    )


def _join(site: PagedAttention, chip: TritonChip) -> KernelPlan:
    return KernelPlan(
        kernel="join_parts",
        config="a program for each head",
        buffers={"partials": "f32", "positions": "i32", "span_list": "i32", **_optional(site), "out": site.dtype},
        sizes={"spans": site.sizes["spans"]},
        constants={**_shared(site), "N": _keys(site, chip)},
        warps=4 if site.head_size <= WIDE else 8,
        stages=1,
        programs=lambda sizes: sizes["spans"] * site.heads,
    )
