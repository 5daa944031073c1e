"""How the norm kernel divides its work."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Norm
from anychip.kernels.triton.plan import KernelPlan, check_extents
from anychip.kernels.triton.planner import register_plans

_MAX_WIDTH = 8192  # columns that are held in registers; a wider row is read three times
_SMALLEST = 2048  # elements in a block; narrow rows share one
_FEATURES = (
    FLOATS,
    "centered=False",
    "weight=False",
    "bias=False",
    "wide_input",
    "wide_weights",
    "residual",
    "keeps_sum",
)


@register_plans(Norm, supports=_FEATURES)
def plans(site: Norm, _: TritonChip) -> list[KernelPlan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, width=site.width):
        return declined
    if 0 < site.epsilon < 2**-126:
        return Declined("its square root would read so small an epsilon as zero")
    columns = min(power_of_two(site.width), _MAX_WIDTH)
    rows = max(_SMALLEST // columns, 1)
    warps = 4 if columns <= _SMALLEST else 8
    given, weights = ("f32" if wide else site.dtype for wide in (site.wide_input, site.wide_weights))
    plan = KernelPlan(
        kernel="norm",
        config=f"{rows}x{columns}, {warps} warps",
        buffers={
            "x": given,
            "residual": given if site.residual else None,
            "weight": weights if site.weight else None,
            "bias": weights if site.bias else None,
            "out": site.dtype,
            "sums": given if site.keeps_sum else None,
        },
        sizes={"rows": site.sizes["rows"]},
        constants={
            "WIDTH": site.width,
            "EPSILON": float(site.epsilon),
            "CENTERED": site.centered,
            "ROWS": rows,
            "COLUMNS": columns,
        },
        warps=warps,
        stages=1,
        programs=lambda sizes: ceil_div(sizes["rows"], rows),
        results=("out", "sums") if site.keeps_sum else ("out",),
    )
    return [plan]
