"""The plan for rotary embedding."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Rotary
from anychip.kernels.triton.plan import KernelPlan, check_extents
from anychip.kernels.triton.planner import register_plans

_BLOCK = 1024  # pairs that a program turns


@register_plans(Rotary, supports=[FLOATS, "epsilon"])
def plans(site: Rotary, _: TritonChip) -> list[KernelPlan] | Declined:
    batch = site.sizes["batch"].value
    if declined := check_extents(batch=batch, heads=site.heads, rows=site.sizes["rows"].value, width=site.width):
        return declined
    if (columns := power_of_two(site.width // 2)) > _BLOCK:
        return Declined(f"heads of up to {2 * _BLOCK} elements are covered, not of {site.width}")
    rows, weight = _BLOCK // columns, None if site.epsilon is None else "f32"
    return [
        KernelPlan(
            kernel="rotary",
            config=f"{rows}x{columns}",
            buffers={**dict.fromkeys(("x", "cos", "sin"), site.dtype), "weight": weight, "out": site.dtype},
            sizes={name: size for name, size in site.sizes.items() if name != "batch"},
            constants={"HEADS": site.heads, "HALF": site.width // 2, "M": rows, "N": columns, "EPSILON": site.epsilon},
            warps=4,
            stages=1,
            programs=lambda sizes: (batch or sizes["batch"]) * site.heads * ceil_div(sizes["rows"], rows),
        )
    ]
