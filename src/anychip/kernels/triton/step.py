"""Plans for the ops of a generation step: the paged cache, and sampling."""

from typing import Any

from anychip.core.paging import PAGE, SPAN
from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import PagedAttention, PageStore, Sampling, Stepping
from anychip.kernels.triton.attention import SMALLEST, Tiling
from anychip.kernels.triton.plan import Constant, Plan, power_of_two

_LARGEST_HEAD = 256
_PROGRAMS, _SPARE = 512, 8  # lone tokens' keys are shared among about so many programs, and no more than 64 ways
_INDICES = dict.fromkeys(("positions", "starts", "table"), "i32")


def stages(site: PagedAttention) -> list[PagedAttention]:
    return [replace(site, stage=stage) for stage in ("parts", "join", "spans")]


def plans(site: Stepping, chip: TritonChip) -> list[Plan] | Declined:
    if isinstance(site, PageStore):
        return [_store(site)]
    if isinstance(site, Sampling):
        return [_sampling(site, chip)]
    if site.head_size > _LARGEST_HEAD:
        return Declined(f"heads of up to {_LARGEST_HEAD} elements are covered, not of {site.head_size}")
    if site.stage == "join":
        return [_join(site)]
    return [_attention(site, tiling) for tiling in _tilings(site)]


def _store(site: PageStore) -> Plan:
    block = power_of_two(site.width)
    heads = min(power_of_two(site.heads), max(1024 // block, 1))
    return Plan(
        kernel="store_pages",
        config=f"{heads}x{block}",
        buffers={"k": site.dtype, "v": site.dtype, **_INDICES, "out": site.dtype},
        sizes={
            f"{name}_{stride}": site.sizes[f"{name}_{stride}"] for name in "kv" for stride in ("offset", "head", "row")
        },
        constants={"HEADS": site.heads, "WIDTH": site.width, "PAGE": PAGE, "HEADS_BLOCK": heads, "BLOCK": block},
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["tokens"] * ceil_div(site.heads, heads),
    )


def _block(site: PagedAttention) -> int:
    return max(power_of_two(site.head_size), 16)


def _keys(site: PagedAttention) -> int:
    """That a lone token's program visits at a time. "parts" and "join" must agree on it."""
    return 32 if site.dtype == "f32" or site.head_size > 128 else 64


def _tilings(site: PagedAttention) -> list[Tiling]:
    least = max(power_of_two(site.heads // site.kv_heads), 16)
    if site.stage == "parts":
        return [Tiling(least, _keys(site), 4, stages) for stages in (3, 2, 1)]
    narrow = site.dtype != "f32" and site.head_size <= 128
    tilings = [Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 2)] if narrow else [Tiling(32, 32, 4, 2)]
    return [replace(tiling, m=max(tiling.m, least)) for tiling in (*tilings, SMALLEST)]


def _shared(site: PagedAttention) -> dict[str, Constant]:
    heads = {"KV_HEADS": site.kv_heads, "GROUP": site.heads // site.kv_heads, "SIZE": site.head_size}
    return {**heads, "WINDOW": site.window, "PROGRAMS": _PROGRAMS, "SPARE": _SPARE, "BLOCK": _block(site)}


def _attention(site: PagedAttention, tiling: Tiling) -> Plan:
    lone = site.stage == "parts"

    def shares(sizes: Sizes) -> Any:
        if lone:
            return (_PROGRAMS - 1) // (sizes["spans"] * site.kv_heads + _SPARE) + 1
        return (sizes["tokens"] > sizes["spans"]) * ceil_div(SPAN, tiling.m // (site.heads // site.kv_heads))

    def parts(sizes: Sizes) -> Any:
        return sizes["spans"] * shares(sizes) * (site.heads * (_block(site) + 4) * 4)

    buffers = {"q": site.dtype, "cache": site.dtype, **_INDICES, "span_list": "i32", "out": site.dtype}
    scores = {"SCALE": float(site.scale), "SOFTCAP": float(site.softcap)}
    return Plan(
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


def _join(site: PagedAttention) -> Plan:
    return Plan(
        kernel="join_parts",
        config="a program for each head",
        buffers={"partials": "f32", "positions": "i32", "span_list": "i32", "out": site.dtype},
        sizes={"spans": site.sizes["spans"]},
        constants={**_shared(site), "N": _keys(site)},
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["spans"] * site.heads,
    )


def _sampling(site: Sampling, chip: TritonChip) -> Plan:
    block = min(power_of_two(site.vocabulary), 8192)
    warps = max(block // 8 // chip.warp_size, 1)
    return Plan(
        kernel="sampling",
        config=f"{block} tokens at a time, {warps} warps",
        buffers={"logits": site.dtype, "settings": "i32", "edits": "i32", "out": "i32", "parts": "f32"},
        sizes={},
        constants={"COUNT": site.vocabulary, "BLOCK": block},
        warps=warps,
        stages=1,
        programs=lambda sizes: sizes["rows"],
        second_result=lambda sizes: sizes["rows"] * (4 * site.vocabulary),
    )
