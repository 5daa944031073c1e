"""Plans for attention to a paged KV cache."""

from typing import Any

from anychip.core import fp8_cache
from anychip.core.paging import PAGE, SPAN
from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.cache_types import in_stages
from anychip.kernels.features import CACHES, FLOATS, PAGED
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import PagedAttention
from anychip.kernels.triton.attention import LEANEST, MAX_HEAD_SIZE, SMALLEST, WIDE, Tiling, rdna_tilings, wide_tilings
from anychip.kernels.triton.pages import INDICES
from anychip.kernels.triton.plan import Constant, KernelPlan, is_hopper, is_rdna
from anychip.kernels.triton.planner import register_plans

_PROGRAMS, _SPARE = 512, 8  # lone tokens' keys are shared among about so many programs, and no more than 64 ways
_SLOTS, _TURNS = 128, 64  # about so many spans have programs at once, which each take up to so many in turn
_FP8_DECODE = ((4, 3), (2, 3), (4, 4), (4, 2))  # warps and stages


@register_plans(PagedAttention, supports=[FLOATS, CACHES, *PAGED, "stage=parts|join|spans"], split=in_stages)
def plans(site: PagedAttention, chip: TritonChip) -> list[KernelPlan] | Declined:
    if site.head_size > MAX_HEAD_SIZE:
        return Declined(f"heads of up to {MAX_HEAD_SIZE} elements are covered, not of {site.head_size}")
    if site.stage == "join":
        return [_join(site, chip)]
    usual = [_attention(site, tiling, chip) for tiling in _tilings(site, chip)]
    return [*(_fp8_decode(site, tiling, chip) for tiling in _fp8_decode_tilings(site, chip)), *usual]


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


def _fp8_decode_tilings(site: PagedAttention, chip: TritonChip) -> list[Tiling]:
    if (site.cache, site.stage) != ("fp8", "parts") or site.dtype == "f32" or chip.is_amd:
        return []
    heads = max(power_of_two(site.heads // site.kv_heads), 8)
    ways = _FP8_DECODE if 16 < site.head_size <= WIDE else ()
    return [Tiling(heads, _keys(site, chip), warps, stages) for warps, stages in ways]


def _shared(site: PagedAttention) -> dict[str, Constant]:
    heads = {"KV_HEADS": site.kv_heads, "GROUP": site.heads // site.kv_heads, "SIZE": site.head_size}
    return {**heads, "WINDOW": site.window, "PROGRAMS": _PROGRAMS, "SPARE": _SPARE, "BLOCK": _block(site)}


def _optional(site: PagedAttention) -> dict[str, str | None]:
    return {"ends": "i32" if site.ends else None, "sinks": site.dtype if site.sinks else None}


def _shares(site: PagedAttention, spans: Any) -> Any:
    """The programs for one head of a lone token."""
    return (_PROGRAMS - 1) // (spans * site.kv_heads + _SPARE) + 1


def _attention(site: PagedAttention, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    lone, is_fp8 = site.stage == "parts", site.cache == "fp8"

    turns = 1 if lone or chip.is_amd else _TURNS

    def programs(sizes: Sizes) -> Any:
        spans = sizes["spans"]
        if lone:
            return spans * _shares(site, spans) * site.kv_heads
        if turns > 1:
            spans -= (spans > _SLOTS) * (spans - ceil_div(spans, _SLOTS * turns) * _SLOTS)
        shares = ceil_div(SPAN, tiling.m // (site.heads // site.kv_heads))
        return (sizes["tokens"] > sizes["spans"]) * spans * (shares * site.kv_heads)

    def parts(sizes: Sizes) -> Any:
        shares = _shares(site, sizes["spans"])
        return (shares > 1) * shares * sizes["spans"] * (site.heads * (_block(site) + 4) * 4)

    buffers = {
        "q": site.dtype,
        "cache": "i8" if is_fp8 else site.dtype,
        **INDICES,
        "span_list": "i32",
        **_optional(site),
    }
    buffers |= {"bias": site.dtype if site.distances else None, "out": site.dtype}
    scores = {"SCALE": float(site.scale), "SOFTCAP": float(site.softcap), "DISTANCES": site.distances}
    blocks = {"M": tiling.m, "N": tiling.n, "SLICE": tiling.slice, "TURNS": turns}
    codes = {"PITCH": fp8_cache.pitch(site.head_size) * is_fp8, "CONVERTS": is_fp8 and is_hopper(chip)}
    return KernelPlan(
        kernel="paged_attention",
        config=f"{tiling}{', keys shared out' * lone}",
        buffers={**buffers, "parts": "f32" if lone else None},
        sizes={name: site.sizes[name] for name in ("spans", "q_offset", "q_head", "q_row")},
        constants={**_shared(site), **scores, "PAGE": PAGE, "SPAN": SPAN, **blocks, **codes},
        warps=tiling.warps,
        stages=tiling.stages,
        programs=programs,
        second_result=parts if lone else None,
    )


def _fp8_decode(site: PagedAttention, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    plan = _attention(site, tiling, chip)
    constants = {name: value for name, value in plan.constants.items() if name not in ("SPAN", "SLICE", "TURNS")}
    return replace(plan, kernel="fp8_decode", config=f"{plan.config}, in pairs", constants=constants, by_warp=True)


def _join(site: PagedAttention, chip: TritonChip) -> KernelPlan:
    return KernelPlan(
        kernel="join_parts",
        config="a program for each head",
        buffers={"partials": "f32", "positions": "i32", "span_list": "i32", **_optional(site), "out": site.dtype},
        sizes={"spans": site.sizes["spans"]},
        constants={**_shared(site), "N": _keys(site, chip)},
        warps=4 if site.head_size <= WIDE else 8,
        stages=1,
        programs=lambda sizes: (_shares(site, sizes["spans"]) > 1) * sizes["spans"] * site.heads,
    )
