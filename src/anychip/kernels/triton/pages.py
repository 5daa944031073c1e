"""The plan for writing to a paged KV cache."""

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.sites import PageStore
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans

INDICES = dict.fromkeys(("positions", "starts", "table"), "i32")


@register_plans(PageStore, supports=[FLOATS])
def plans(site: PageStore, _: TritonChip) -> list[KernelPlan]:
    block = power_of_two(site.width)
    heads = min(power_of_two(site.heads), max(1024 // block, 1))
    plan = KernelPlan(
        kernel="store_pages",
        config=f"{heads}x{block}",
        buffers={"k": site.dtype, "v": site.dtype, **INDICES, "out": site.dtype},
        sizes={
            f"{name}_{stride}": site.sizes[f"{name}_{stride}"] for name in "kv" for stride in ("offset", "head", "row")
        },
        constants={"HEADS": site.heads, "WIDTH": site.width, "PAGE": PAGE, "HEADS_BLOCK": heads, "BLOCK": block},
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["tokens"] * ceil_div(site.heads, heads),
    )
    return [plan]
