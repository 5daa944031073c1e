"""The plan for writing to a paged KV cache."""

from anychip.core import fp8_cache
from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.cache_types import by_type
from anychip.kernels.features import CACHES, FLOATS
from anychip.kernels.sites import PageStore
from anychip.kernels.triton.plan import Constant, KernelPlan
from anychip.kernels.triton.planner import register_plans

INDICES = dict.fromkeys(("positions", "starts", "table"), "i32")


@register_plans(PageStore, supports=[FLOATS, CACHES], split=by_type)
def plans(site: PageStore, _: TritonChip) -> list[KernelPlan]:
    is_fp8 = site.cache == "fp8"
    block = power_of_two(fp8_cache.pitch(site.width) if is_fp8 else site.width)
    heads = min(power_of_two(site.heads), max(1024 // block, 1))
    names = [f"{name}_{stride}" for name in "kv" for stride in ("offset", "head", "row")]
    constants: dict[str, Constant] = {"HEADS": site.heads, "WIDTH": site.width, "PAGE": PAGE}
    if is_fp8:
        constants |= {"PITCH": fp8_cache.pitch(site.width), "MIN_PEAK": fp8_cache.MIN_PEAK}
        constants |= dict(zip(("KEY_CODES", "VALUE_CODES"), fp8_cache.PEAK_CODES, strict=True))
    else:
        names, constants["AHEAD"] = [*names, "fp8"], fp8_cache.STORED_AHEAD
    plan = KernelPlan(
        kernel="store_codes" if is_fp8 else "store_pages",
        config=f"{heads}x{block}",
        buffers={"k": site.dtype, "v": site.dtype, **INDICES, "out": "i8" if is_fp8 else site.dtype},
        sizes={name: site.sizes[name] for name in names},
        constants={**constants, "HEADS_BLOCK": heads, "BLOCK": block},
        warps=4,
        stages=1,
        programs=lambda sizes: sizes["tokens"] * ceil_div(site.heads, heads),
    )
    return [plan]
