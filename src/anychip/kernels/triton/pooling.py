"""The plan for max and average pooling."""

from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, SLIDES
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Pooling
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans
from anychip.kernels.triton.windows import decline_window, window_plan


@register_plans(Pooling, supports=[FLOATS, *SLIDES, "kind=max|mean"])
def plans(site: Pooling, _: TritonChip) -> list[KernelPlan] | Declined:
    return decline_window(site, 1) or [window_plan(site)]
