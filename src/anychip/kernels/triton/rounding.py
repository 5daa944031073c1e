"""The plan for rounding a layer's input to 8 bits."""

from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Rounding
from anychip.kernels.triton.plan import KernelPlan, check_extents, power_of_two
from anychip.kernels.triton.planner import register_plans
from anychip.weights.packing import LARGEST, MIN_PEAK

_MAX_BLOCK = 4096


@register_plans(Rounding, supports=[FLOATS, "element=int8|fp8", "multipliers"])
def plans(site: Rounding, _: TritonChip) -> list[KernelPlan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, width=site.width):
        return declined
    block = min(power_of_two(site.width), _MAX_BLOCK)
    plan = KernelPlan(
        kernel="rounding",
        config=f"blocks of {block}",
        buffers={"x": site.dtype, "multipliers": "f32" if site.multipliers else None, "out": "f32", "codes": "i8"},
        sizes={},
        constants={
            "WIDTH": site.width,
            "BLOCK": block,
            "ELEMENT": site.element,
            "LARGEST": LARGEST[site.element],
            "LEAST_PEAK": MIN_PEAK,
        },
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["rows"],
        second_result=lambda sizes: sizes["rows"] * site.width,
    )
    return [plan]
