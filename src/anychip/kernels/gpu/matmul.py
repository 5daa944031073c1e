"""The matmul kernel's configurations, and the rule that picks one."""

from dataclasses import dataclass
from typing import Any

from anychip.kernels.gpu.plan import Plan, check_extents, is_hopper
from anychip.kernels.launch import Declined, Sizes, ceil_div
from anychip.kernels.sites import Linear
from anychip.targets.target import TritonChip

_PROCESSORS = 132


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False
    persistent: int = 0
    x: str = ""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages" + ", TMA" * self.tma

    def tiles(self, rows: Any, outputs: int) -> Any:
        return ceil_div(rows, self.m) * ceil_div(outputs, self.n)


def plans(site: Linear, chip: TritonChip) -> list[Plan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, inputs=site.inputs, outputs=site.outputs):
        return declined
    if site.dtype == "f32":
        return [plan(site, Tiling(64, 64, 16, 4, 3))]
    if is_hopper(chip) and site.inputs % 8 == 0:
        return [plan(site, Tiling(128, 256, 64, 8, 3, True, 1)), plan(site, Tiling(128, 128, 64, 8, 3))]
    return [plan(site, Tiling(128, 128, 32, 4, 4))]


def plan(site: Linear, tiling: Tiling, few: Tiling | None = None, few_rows: int = 0) -> Plan:
    def programs(sizes: Sizes) -> Any:
        if tiling.persistent:
            return _PROCESSORS * tiling.persistent
        return tiling.tiles(sizes["rows"], site.outputs) + (few.tiles(few_rows, site.outputs) if few else 0)

    second = few or tiling
    return Plan(
        kernel="matmul",
        config=str(tiling),
        buffers={
            "x": site.dtype,
            "weight": site.dtype,
            "bias": site.dtype if site.bias else None,
            "residual": site.dtype if site.residual else None,
            "out": site.dtype,
        },
        sizes={"rows": site.sizes["rows"]},
        constants={
            "INPUTS": site.inputs,
            "OUTPUTS": site.outputs,
            "ACTIVATION": site.activation,
            "M": tiling.m,
            "N": tiling.n,
            "K": tiling.k,
            "STAGES": tiling.stages,
            "TMA": tiling.tma,
            "PERSISTENT": bool(tiling.persistent),
            "FEW_ROWS": few_rows,
            "FEW_M": second.m,
            "FEW_N": second.n,
            "FEW_K": second.k,
            "FEW_STAGES": second.stages,
            "X": tiling.x,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=programs,
    )
