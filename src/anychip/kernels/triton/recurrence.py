"""Plans for the steps of a recurrent layer, all in one launch.

On Hopper a cluster of programs shares the units, since the hardware runs those together and has a barrier for them.
Elsewhere one program has all the units of its sequences, so no program ever waits for another.
"""

from typing import Any

from anychip.core.dtypes import NUMPY
from anychip.core.sizes import ceil_div, power_of_two, round_up
from anychip.core.target import TritonChip
from anychip.kernels.features import CELLS, FLOATS, SEQUENCES
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import Recurrence
from anychip.kernels.triton.plan import KernelPlan, check_extents, is_hopper, precision
from anychip.kernels.triton.planner import register_plans

_ROWS = 16  # sequences in a program, which is also the shortest side of a product
_MAX_CLUSTER = 8
_RESIDENT = 1 << 15  # 16-bit weights that a program keeps in its registers


@register_plans(Recurrence, supports=[FLOATS, *CELLS, *SEQUENCES])
def plans(site: Recurrence, chip: TritonChip) -> list[KernelPlan] | Declined:
    weights = site.directions * len(site.gates) * site.units * site.hidden
    if declined := check_extents(length=site.sizes["length"].value, batch=site.sizes["batch"].value, weights=weights):
        return declined
    padded, narrow = max(power_of_two(site.units), _ROWS), site.dtype != "f32"
    cluster = min(max(padded // 32, 1), _MAX_CLUSTER) if is_hopper(chip) and padded > 64 else 1
    share = padded // cluster
    if chip.is_amd:
        tiles = [(64, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)]
    else:
        tiles = [(64, 64, 8, 4), (64, 64, 8, 3), (64, 32, 4, 2)] if narrow else [(64, 32, 8, 3), (32, 16, 4, 2)]
    found = [(min(units, share), min(depth, padded), warps, stages) for units, depth, warps, stages in tiles]
    if narrow and not chip.is_amd and site.phases == 1 and len(site.gates) * share * padded <= _RESIDENT:
        found.insert(0, (share, padded, 4, 1))
    return [_plan(site, chip, cluster, *each) for each in dict.fromkeys(found)]


def _plan(
    site: Recurrence, chip: TritonChip, cluster: int, units: int, depth: int, warps: int, stages: int
) -> KernelPlan:
    middle = round_up(site.hidden, _ROWS)
    pitch = middle + round_up(site.units, _ROWS) * (site.phases - 1)
    resident = site.phases == 1 and min(units * cluster, depth) >= site.hidden

    def history(sizes: Sizes) -> Any:
        return (sizes["length"] + 1) * sizes["batch"] * (site.directions * pitch * NUMPY[site.dtype].itemsize)

    layout = {"DIRECTIONS": site.directions, "REVERSE": site.reverse, "BATCH_FIRST": site.batch_first, "PITCH": pitch}
    sides = {"HIDDEN": site.hidden, "UNITS": site.units, "WIDTH": site.width, "MIDDLE": middle}
    tiling = {"M": _ROWS, "N": units, "K": depth, "CLUSTER": cluster, "RESIDENT": resident}
    cell = {"CELL": site.cell, "GATES": len(site.gates), "ONNX": site.order == "onnx"}
    return KernelPlan(
        kernel="recurrence",
        config=f"{_ROWS}x{units}x{depth}, {warps} warps"
        + f", clusters of {cluster}" * (cluster > 1)
        + ", resident weights" * resident,
        buffers={
            "gates": site.dtype,
            "weight": site.dtype,
            "projection": site.dtype if site.projection else None,
            "bias": site.dtype if site.bias else None,
            "state": "f32",
            "lengths": "i32" if site.lengths else None,
            "out": site.dtype,
            "final": "f32",
            "parts": site.dtype,
        },
        sizes={name: site.sizes[name] for name in ("length", "batch")},
        constants={**cell, **sides, **layout, **tiling, "PRECISION": precision(site.dtype, False, site.hidden, chip)},
        warps=warps,
        stages=stages,
        programs=lambda sizes: ceil_div(sizes["batch"], _ROWS) * (site.directions * cluster),
        second_result=history,
        cluster=cluster,
        results=("out", "final"),
    )
