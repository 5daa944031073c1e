"""Plans for the gated delta rule."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import L2_EPSILON, GatedDeltaRule
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans

_MAX_KEY_SIZE = 512
_SIZES = ("tokens", "runs", *(f"{name}_{stride}" for name in "qkv" for stride in ("offset", "head", "row")))
_WARP_ELEMENTS = 2048  # of the state, in one warp's registers


@register_plans(GatedDeltaRule, supports=[FLOATS, "normalizes"])
def plans(site: GatedDeltaRule, _: TritonChip) -> list[KernelPlan] | Declined:
    if site.key_size > _MAX_KEY_SIZE:
        return Declined(f"keys of up to {_MAX_KEY_SIZE} elements are covered, not of {site.key_size}")
    return [_plan(site, columns) for columns in (16, 8)]


def _plan(site: GatedDeltaRule, columns: int) -> KernelPlan:
    """With one warp, a token's sums need no barrier."""
    rows, strips = power_of_two(site.key_size), ceil_div(site.value_size, columns)
    indices = {"g": "f32", "beta": "f32", "run_list": "i32", "saves": "i32"}
    return KernelPlan(
        kernel="gated_delta_rule",
        config=f"{rows}x{columns}",
        buffers={**dict.fromkeys("qkv", site.dtype), **indices, "states": "f32", "out": site.dtype},
        sizes={name: site.sizes[name] for name in _SIZES},
        constants={
            "HEADS": site.heads,
            "GROUP": site.heads // site.key_heads,
            "KEY_SIZE": site.key_size,
            "VALUE_SIZE": site.value_size,
            "SCALE": site.key_size**-0.5,
            "EPSILON": L2_EPSILON if site.normalizes else None,
            "ROWS": rows,
            "COLUMNS": columns,
        },
        warps=ceil_div(rows * columns, _WARP_ELEMENTS),
        stages=1,
        programs=lambda sizes: sizes["runs"] * (site.heads * strips),
        results=("states", "out"),
    )
