"""The plan for unpacking a whole quantized weight."""

import math

from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.features import PACKINGS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Unpacking
from anychip.kernels.triton.matmul import codes_together
from anychip.kernels.triton.plan import Constant, KernelPlan, is_hopper
from anychip.kernels.triton.planner import register_plans
from anychip.kernels.triton.tilings import Tiling

_TILING = Tiling(1, 16, 256, 4, 1, by_warp=True)
_MIN_WEIGHTS, _MAX_WEIGHTS = 1 << 21, 1 << 28  # fewer gain less than a launch costs, and more take too much memory


@register_plans(Unpacking, supports=["dtype=f16|bf16", *PACKINGS])
def plans(site: Unpacking, chip: TritonChip) -> list[KernelPlan] | Declined:
    packing, tiling, weights = site.packing, _TILING, site.inputs * site.outputs
    if not is_hopper(chip) or site.inputs % 32 or not _MIN_WEIGHTS <= weights <= _MAX_WEIGHTS:
        return Declined("unpacking in each tile is as quick")
    parts = {"weight": "i8", "scales": packing.scales, "zeros": "i8" if packing.zeros else None}
    run, together = math.gcd(packing.group, tiling.k), codes_together(packing, site.dtype, tiling, chip)
    codes: dict[str, Constant] = {"ELEMENT": packing.element, "GROUP": packing.group, "RUN": run, "TOGETHER": together}
    plan = KernelPlan(
        kernel="unpacking",
        config=f"{tiling.n}x{tiling.k}",
        buffers={**parts, "out": "i32", "parts": site.dtype},
        sizes={},
        constants={"INPUTS": site.inputs, "OUTPUTS": site.outputs, "N": tiling.n, "K": tiling.k} | codes,
        warps=tiling.warps,
        stages=1,
        programs=lambda _: ceil_div(site.outputs, tiling.n) * ceil_div(site.inputs, tiling.k),
        second_result=lambda _: 2 * weights,
    )
    return [plan]
