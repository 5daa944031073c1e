"""The plan for products of two computed matrices."""

from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined, is_long
from anychip.kernels.sites import Batched
from anychip.kernels.triton.matmul import segment
from anychip.kernels.triton.plan import KernelPlan, check_extents, precision
from anychip.kernels.triton.planner import register_plans

_COUNTS = ("batch", "heads", "rows", "columns", "depth")


@register_plans(Batched, supports=[FLOATS, "transposed"])
def plans(site: Batched, chip: TritonChip) -> list[KernelPlan] | Declined:
    known = {name: site.sizes[name].value for name in _COUNTS}
    if declined := check_extents(**known):
        return declined
    arithmetic = precision(site.dtype, site.tf32, known["depth"], chip)
    wide = site.dtype == "f32" and arithmetic == "ieee"
    long = is_long(known["depth"], site.dtype)
    large = (
        (site.dtype != "f32" or arithmetic == "tf32")
        and not long
        and min(known["rows"] or 0, known["columns"] or 0) >= 1024
    )
    side, depth = (128, 32) if large else (32, 16) if wide else (64, 32)
    tile = {"M": side, "N": side, "K": depth, "SEGMENT": segment(depth, site.dtype) if long else 0}
    return [
        KernelPlan(
            kernel="batched",
            config=f"{side}x{side}x{depth}",
            buffers=dict.fromkeys(("x", "y", "out"), site.dtype),
            sizes={name: size for name, size in site.sizes.items() if name != "batch"},
            constants={"TRANSPOSED": site.transposed, "PRECISION": arithmetic, **tile},
            warps=4,
            stages=2 if chip.is_amd else 3,
            programs=lambda sizes: (
                (known["batch"] or sizes["batch"])
                * sizes["heads"]
                * ceil_div(sizes["rows"], side)
                * ceil_div(sizes["columns"], side)
            ),
        )
    ]
