"""The plan for sampling."""

from anychip.core.sizes import power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.sites import Sampling
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans


@register_plans(Sampling, supports=[FLOATS, "penalties"])
def plans(site: Sampling, chip: TritonChip) -> list[KernelPlan]:
    block = min(power_of_two(site.vocabulary), 8192)
    warps = max(block // 8 // chip.warp_size, 1)
    optional = dict.fromkeys(("penalties", "latest"), "i32" if site.penalties else None)
    plan = KernelPlan(
        kernel="sampling",
        config=f"{block} tokens at a time, {warps} warps",
        buffers={"logits": site.dtype, "settings": "i32", "edits": "i32", **optional, "out": "i32", "parts": "f32"},
        sizes={},
        constants={"COUNT": site.vocabulary, "BLOCK": block},
        warps=warps,
        stages=1,
        programs=lambda sizes: sizes["rows"],
        second_result=lambda sizes: sizes["rows"] * (4 * site.vocabulary),
    )
    return [plan]
