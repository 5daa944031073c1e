"""The plan for rounding a layer's input to 8 bits."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Rounding
from anychip.kernels.triton.plan import KernelPlan, check_extents
from anychip.kernels.triton.planner import register_plans
from anychip.weights.packing import LARGEST, MIN_PEAK

_MAX_BLOCK, _IMAGE_BLOCK, _PART = 4096, 2048, 16384  # elements


@register_plans(Rounding, supports=[FLOATS, "element=int8|fp8", "multipliers", "stage=scales|images"])
def plans(site: Rounding, _: TritonChip) -> list[KernelPlan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, width=site.width):
        return declined
    if site.stage != "rows":
        return [_by_image(site)] if site.element == "int8" else Declined("only int8 is rounded by image")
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


def _by_image(site: Rounding) -> KernelPlan:
    last, rows, images = site.stage == "images", ceil_div(_PART, site.width), site.sizes["images"].value
    buffers = {"x": site.dtype, "multipliers": "f32" if site.multipliers else None}
    buffers |= {"row_scales": "f32" if last else None, "out": "f32", "codes": "i8" if last else None}
    limits = {"LARGEST": LARGEST["int8"], "LEAST_PEAK": MIN_PEAK}
    return KernelPlan(
        kernel="image_rounding",
        config=f"{'codes' if last else 'scales'} of images",
        buffers=buffers,
        sizes={"rows": site.sizes["rows"]},
        constants={"WIDTH": site.width, "ROWS": rows, "BLOCK": _IMAGE_BLOCK, **limits},
        warps=4,
        stages=1,
        programs=lambda sizes: (images or sizes["images"]) * ceil_div(sizes["rows"], rows),
        second_result=(lambda sizes: (images or sizes["images"]) * sizes["rows"] * site.width) if last else None,
    )
