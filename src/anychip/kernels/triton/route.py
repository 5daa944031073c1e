"""The plan for routing."""

from anychip.core.sizes import power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, WEIGHINGS
from anychip.kernels.sites import Routing
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans


@register_plans(Routing, supports=[FLOATS, WEIGHINGS])
def plans(site: Routing, _: TritonChip) -> list[KernelPlan]:
    shape = {"EXPERTS": site.experts, "SLOTS": site.slots, "BLOCK": power_of_two(site.experts)}
    plan = KernelPlan(
        kernel="route",
        config="a warp for each row",
        buffers={"scores": site.dtype, "out": "f32", "sums": "i32"},
        sizes={},
        constants={**shape, "WEIGHING": site.weighing},
        warps=1,
        stages=1,
        programs=lambda sizes: site.sizes["rows"].value or sizes["rows"],
        results=("out", "sums"),
    )
    return [plan]
