"""The configurations of the kernels for quantized layers."""

import math
from functools import partial

from anychip.kernels.gpu.matmul import Tiling, decline, epilogue_buffers, programs
from anychip.kernels.gpu.plan import Plan, check_extents, is_hopper, power_of_two
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Linear, Rounding
from anychip.targets.target import TritonChip
from anychip.weights.packing import LARGEST, LEAST_PEAK

_FEW_ROWS = 16
_FEW = Tiling(_FEW_ROWS, 64, 128, 4, 4)
_UNPACKING = (Tiling(128, 128, 64, 4, 3), Tiling(64, 64, 64, 4, 2))
_IEEE = (Tiling(32, 64, 32, 4, 2),)
_ON_CODES = (Tiling(128, 128, 128, 8, 3), Tiling(64, 64, 64, 4, 2))
_WIDEST_BLOCK = 4096


def plans(site: Linear, chip: TritonChip) -> list[Plan] | Declined:
    assert site.packing is not None
    if declined := decline(site):
        return declined
    if site.packing.rounds and site.packing.element == "fp8" and not is_hopper(chip):
        return Declined("the kernel for fp8 products needs sm_90")
    rows = site.sizes["rows"].value
    ladder: tuple[Tiling, ...] = _ON_CODES if site.packing.rounds else _IEEE if site.dtype == "f32" else _UNPACKING
    if rows is not None and rows <= _FEW_ROWS and ladder != _IEEE:
        ladder = (_FEW, *ladder)
    return [_plan(site, tiling, _FEW_ROWS if rows is None and ladder != _IEEE else 0) for tiling in ladder]


def _plan(site: Linear, tiling: Tiling, few_rows: int) -> Plan:
    packing = site.packing
    assert packing is not None
    kind = f"{packing.element} {'products' if packing.rounds else 'weights'}"
    return Plan(
        kernel="packed_matmul",
        config=f"{kind}, {tiling}" + f"; up to {few_rows} rows, {_FEW.m}x{_FEW.n}x{_FEW.k}" * bool(few_rows),
        buffers={
            "x": "i8" if packing.rounds else site.dtype,
            "row_scales": "f32" if packing.rounds else None,
            "weight": "i8",
            "scales": packing.scales,
            "zeros": "i8" if packing.zeros else None,
            **epilogue_buffers(site),
        },
        sizes={"rows": site.sizes["rows"]},
        constants={
            "INPUTS": site.inputs,
            "OUTPUTS": site.outputs,
            "ACTIVATION": site.activation,
            "ELEMENT": packing.element,
            "GROUP": packing.group,
            "RUN": math.gcd(packing.group, tiling.k, _FEW.k),
            "M": tiling.m,
            "N": tiling.n,
            "K": tiling.k,
            "FEW_ROWS": few_rows,
            "FEW_N": _FEW.n,
            "FEW_K": _FEW.k,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=partial(programs, site, tiling, _FEW, few_rows),
    )


def rounding_plans(site: Rounding) -> list[Plan] | Declined:
    if site.stage != "rows":
        return Declined("no Triton kernel for it yet")
    if declined := check_extents(rows=site.sizes["rows"].value, width=site.width):
        return declined
    block = min(power_of_two(site.width), _WIDEST_BLOCK)
    plan = Plan(
        kernel="rounding",
        config=f"blocks of {block}",
        buffers={"x": site.dtype, "multipliers": "f32" if site.multipliers else None, "out": "f32", "codes": "i8"},
        sizes={},
        constants={
            "WIDTH": site.width,
            "BLOCK": block,
            "ELEMENT": site.element,
            "LARGEST": LARGEST[site.element],
            "LEAST_PEAK": LEAST_PEAK,
        },
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["rows"],
        second_result=lambda sizes: sizes["rows"] * site.width,
    )
    return [plan]
