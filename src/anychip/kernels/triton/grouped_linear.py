"""Plans for the products of a mixture of experts: a GEMV for few rows, and a sort and a grouped GEMM for more."""

import math
from itertools import pairwise
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, PACKINGS
from anychip.kernels.launch import Sizes
from anychip.kernels.sites import Band, ExpertSort, GroupedLinear, Site, few_rows, max_rows
from anychip.kernels.triton.matmul import ACTIVATIONS, codes_together
from anychip.kernels.triton.plan import Constant, KernelPlan, is_hopper, precision
from anychip.kernels.triton.planner import in_bands, register_plans
from anychip.kernels.triton.tilings import Tiling

_FEATURES = (FLOATS, "by_slot", "bias", "gate=halves|pairs", ACTIVATIONS, "limit", "shift", "combines", *PACKINGS)
_SORTED = 2048  # pairs at a time
# By the most rows that an expert gets on average.
_HOPPER = {8: Tiling(16, 64, 128, 4, 4), 64: Tiling(64, 128, 64, 4, 4), None: Tiling(128, 256, 64, 8, 4)}
_HOPPER_PACKED = {
    8: Tiling(16, 64, 256, 4, 3, tma=True),
    64: Tiling(64, 128, 64, 4, 4, tma=True),
    None: Tiling(128, 128, 64, 4, 3, tma=True),
}
_OTHERS = {8: Tiling(16, 64, 64, 4, 2), None: Tiling(64, 64, 64, 4, 2)}
_F32 = {None: Tiling(32, 64, 32, 4, 2)}
_SMALLEST = Tiling(16, 32, 32, 4, 2)


def _sort_bands(site: ExpertSort, _: TritonChip) -> list[Site]:
    return [replace(site, band=Band(few_rows(site)))]


@register_plans(ExpertSort, supports=["dtype=i32"], split=_sort_bands)
def sort_plans(site: ExpertSort, _: TritonChip) -> list[KernelPlan]:
    plan = KernelPlan(
        kernel="expert_sort",
        config="a program for each expert",
        buffers={"chosen": "i32", "out": "i32", "parts": "i32"},
        sizes={"rows": site.sizes["rows"]},
        constants={"EXPERTS": site.experts, "SLOTS": site.slots, "BLOCK": _SORTED},
        warps=8,
        stages=1,
        programs=lambda _: site.experts,
        second_result=lambda _: 4 * site.experts,
    )
    return [plan]


def _tilings(site: GroupedLinear, chip: TritonChip) -> dict[float, Tiling]:
    """By the most rows of a call."""
    table: Any = _F32 if site.dtype == "f32" else _OTHERS
    if table is _OTHERS and is_hopper(chip):
        table = _HOPPER_PACKED if site.packing else _HOPPER
    return {each * site.experts // site.slots if each else math.inf: tiling for each, tiling in table.items()}


def _bands(site: GroupedLinear, chip: TritonChip) -> list[Site]:
    few = few_rows(site)
    limits = [int(limit) for limit in _tilings(site, chip) if few < limit < math.inf]
    ends = [0, few] if site.combines and site.stage == "all" else [0, few, *limits][site.combines :]
    bands = [Band(above or 0, maximum) for above, maximum in pairwise([*ends, None])]
    rows = site.sizes["rows"].value
    return in_bands(site, [band for band in bands if not rows or band.holds(rows)] or bands[:1])


@register_plans(GroupedLinear, supports=[*_FEATURES, "stage=products"], split=_bands)
def plans(site: GroupedLinear, chip: TritonChip) -> list[KernelPlan]:
    if site.stage == "all" and max_rows(site) <= few_rows(site):
        return [_gemv(site)]
    if site.stage == "all" and site.combines:
        return [_combine(site)]
    tiling = next(tiling for limit, tiling in _tilings(site, chip).items() if max_rows(site) <= limit)
    if site.gate == "halves" or site.inputs % 32:  # a tile's weights lie apart, or its rows are not aligned
        tiling = replace(tiling, tma=False)
    return [_gemm(site, each, chip) for each in (tiling, _SMALLEST)]


def _rows(site: GroupedLinear, sizes: Sizes) -> Any:
    return site.sizes["rows"].value or sizes["rows"]


def _operands(site: GroupedLinear, codes: str) -> dict[str, str | None]:
    packing = site.packing
    parts = {"scales": packing.scales if packing else None, "zeros": "i8" if packing and packing.zeros else None}
    return {
        "x": site.dtype,
        "weight": codes if packing else site.dtype,
        **parts,
        "bias": site.dtype if site.bias else None,
    }


def _constants(site: GroupedLinear) -> dict[str, Constant]:
    return {
        "EXPERTS": site.experts,
        "SHARING": 1 if site.by_slot else site.slots,
        "INPUTS": site.inputs,
        "OUTPUTS": site.outputs,
        "GATE": site.gate,
        "ACTIVATION": site.activation,
        "LIMIT": site.limit,
        "SHIFT": site.shift,
        "ELEMENT": site.packing.element if site.packing else None,
        "GROUP": site.packing.group if site.packing else 0,
    }


def _gemv(site: GroupedLinear) -> KernelPlan:
    slots = power_of_two(site.slots) if site.combines else 1
    width = site.inputs // (site.packing.per_word if site.packing else 1)
    depth = min(128 if site.packing else 256 if site.combines or width % 1024 else 1024, power_of_two(width))
    sums = max((4 if depth == 1024 else 8) // slots, 2)
    unrolled = min(ceil_div(width, depth), 8)
    across = ceil_div(site.sums, sums) * (1 if site.combines else site.slots)
    return KernelPlan(
        kernel="grouped_gemv",
        config=f"{slots}x{sums}x{depth}, a pair at a time",
        buffers=_operands(site, "i32")
        | {"chosen": "i32", "shares": "f32" if site.combines else None, "out": site.dtype},
        sizes={},
        constants=_constants(site) | {"SLOTS": site.slots, "P": slots, "N": sums, "K": depth, "UNROLLED": unrolled},
        warps=4,
        stages=1,
        programs=lambda sizes: _rows(site, sizes) * across,
    )


def _gemm(site: GroupedLinear, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    packing = site.packing
    blocks = {"M": tiling.m, "N": tiling.n, "K": tiling.k, "STAGES": tiling.stages, "TMA": tiling.tma}
    unpacking: dict[str, Constant] = {
        "RUN": math.gcd(packing.group if packing else 0, tiling.k),
        "TOGETHER": codes_together(packing, site.dtype, tiling, chip) if packing else 0,
        "PRECISION": "ieee" if packing else precision(site.dtype, False, site.inputs, chip),
    }
    across = ceil_div(site.sums, tiling.n)
    return KernelPlan(
        kernel="grouped_matmul",
        config=f"{packing.element} weights, {tiling}" if packing else str(tiling),
        buffers=_operands(site, "i8") | {"order": "i32", "groups": "i32", "out": site.dtype},
        sizes={},
        constants=_constants(site) | blocks | unpacking | {"BLOCK": power_of_two(site.experts)},
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: (_rows(site, sizes) * site.slots // tiling.m + site.experts) * across,
        registers=tiling.registers,
        by_warp=tiling.by_warp,
    )


def _combine(site: GroupedLinear) -> KernelPlan:
    block = min(power_of_two(site.outputs), 1024)
    return KernelPlan(
        kernel="combine_experts",
        config=f"blocks of {block}",
        buffers={"products": site.dtype, "shares": "f32", "out": site.dtype},
        sizes={},
        constants={"SLOTS": site.slots, "OUTPUTS": site.outputs, "BLOCK": block},
        warps=4,
        stages=1,
        programs=lambda sizes: _rows(site, sizes) * ceil_div(site.outputs, block),
    )
