"""The matmul kernel's configurations, and the rule that picks one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from anychip.kernels.gpu.plan import Plan, check_extents, is_hopper
from anychip.kernels.launch import Declined, Sizes, ceil_div
from anychip.kernels.sites import Linear
from anychip.targets.target import TritonChip

_PROCESSORS = 132  # the most that a Hopper card has; near enough for the other large cards
_BUSY = 88  # tiles that keep the chip busy
_IDLE = 40  # with fewer large tiles than this, small ones finish sooner
_MANY_ROWS = 16384  # what the main tiling is chosen for, when rows are unknown


@dataclass(frozen=True)
class Tiling:
    m: int  # rows
    n: int  # outputs
    k: int  # inputs
    warps: int
    stages: int
    tma: bool = False  # and persistent

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages" + ", TMA" * self.tma

    def tiles(self, rows: Any, outputs: int) -> Any:
        return ceil_div(rows, self.m) * ceil_div(outputs, self.n)


# Each ladder runs from the largest tile to the smallest.
_SMALL = (Tiling(64, 64, 64, 4, 4), Tiling(64, 32, 128, 4, 4))
HOPPER = (
    Tiling(128, 256, 64, 8, 4, tma=True),
    Tiling(128, 256, 64, 8, 3, tma=True),  # for an epilogue that leaves no room for a fourth stage
    Tiling(128, 128, 64, 4, 3),
    Tiling(64, 128, 64, 4, 4),
    *_SMALL,
)
AMPERE = (Tiling(128, 128, 32, 4, 4), *_SMALL)
AMD = (Tiling(128, 128, 64, 4, 2), Tiling(64, 64, 64, 4, 2), Tiling(32, 32, 64, 4, 2))  # within 64 KB
UNALIGNED = (Tiling(64, 64, 32, 4, 3),)  # rows that do not start on 16 bytes are loaded in small pieces
IEEE = (Tiling(128, 64, 16, 4, 3), Tiling(32, 32, 32, 4, 3))  # no tensor cores: theirs is TF32
FEW = {4: _SMALL[0], 8: Tiling(64, 64, 64, 8, 6)}  # by warps, which two tilings in one kernel must share
_OTHERS: dict[tuple[Tiling, ...], tuple[Tiling, ...]] = {
    HOPPER: (
        *(Tiling(128, 128, 64, warps, 5, tma=True) for warps in (4, 8)),
        *(Tiling(256, 128, 64, 8, 4, tma=True), Tiling(128, 256, 64, 8, 3), Tiling(128, 128, 64, 8, 4)),
        *(Tiling(64, 64, 128, 4, 4), Tiling(64, 16, 256, 4, 4), Tiling(16, 32, 256, 4, 4)),
    ),
    AMPERE: (
        Tiling(128, 256, 32, 8, 3),
        Tiling(128, 128, 64, 4, 3),
        Tiling(128, 64, 32, 4, 4),
        Tiling(16, 64, 128, 4, 4),
    ),
    IEEE: (Tiling(128, 128, 16, 8, 3), Tiling(64, 64, 16, 4, 3)),
}


def decline(site: Linear) -> Declined | None:
    if site.gated or site.activation in ("relu6", "hardswish"):
        return Declined("the Triton kernel lacks this epilogue")
    return check_extents(rows=site.sizes["rows"].value, inputs=site.inputs, outputs=site.outputs)


def plans(site: Linear, chip: TritonChip) -> list[Plan] | Declined:
    if declined := decline(site):
        return declined
    rows, ladder = site.sizes["rows"].value, _ladder(site, chip)
    start = next((i for i, tiling in enumerate(ladder) if _suits(tiling, rows or _MANY_ROWS, site.outputs)), -1)
    return [plan(site, tiling, _few(tiling, chip)) for tiling in ladder[start:]]


def other_plans(site: Linear, chip: TritonChip) -> list[Plan]:
    ladder = _ladder(site, chip)
    tilings = (*ladder, *_OTHERS.get(ladder, ()))
    return [plan(site, tiling, _few(tiling, chip)) for tiling in tilings if tiling.n < 2 * max(site.outputs, 32)]


def _ladder(site: Linear, chip: TritonChip) -> tuple[Tiling, ...]:
    if site.dtype == "f32":
        return IEEE
    if site.inputs % 8 or (site.transposed and site.outputs % 8):
        return UNALIGNED
    return HOPPER if is_hopper(chip) else AMD if chip.backend == "hip" else AMPERE


def _suits(tiling: Tiling, rows: int, outputs: int) -> bool:
    """Whether there are enough tiles, and they are not mostly padding."""
    return tiling.tiles(rows, outputs) >= _BUSY and tiling.m < 2 * max(rows, 64) and tiling.n < 2 * outputs


def _few(tiling: Tiling, chip: TritonChip) -> Tiling:
    return AMD[1] if chip.backend == "hip" else FEW[tiling.warps]


def _few_rows(site: Linear, tiling: Tiling, few: Tiling) -> int:
    """Up to how many rows the kernel switches to small tiles as it runs. Zero for never."""
    if site.sizes["rows"].value is not None or site.dtype == "f32" or tiling.m * tiling.n <= few.m * few.n:
        return 0
    return max(_IDLE // ceil_div(site.outputs, tiling.n) * tiling.m, few.m)


def epilogue_buffers(site: Linear) -> dict[str, str | None]:
    """The last of a product's buffers, which the kernels' `_finish` takes."""
    return {
        "bias": site.dtype if site.bias else None,
        "residual": site.dtype if site.residual else None,
        "out": "f32" if site.wide_result else site.dtype,
    }


def programs(site: Linear, tiling: Tiling, few: Tiling, few_rows: int, sizes: Sizes) -> Any:
    if tiling.tma:
        return _PROCESSORS
    # A formula cannot branch, so it has enough programs for either tiling. Those with no tile return at once.
    return tiling.tiles(sizes["rows"], site.outputs) + few.tiles(few_rows, site.outputs)


def plan(site: Linear, tiling: Tiling, few: Tiling) -> Plan:
    few_rows = _few_rows(site, tiling, few)
    return Plan(
        kernel="matmul",
        config=f"{tiling}; up to {few_rows} rows, {few}" if few_rows else str(tiling),
        buffers={"x": site.dtype, "weight": site.dtype, **epilogue_buffers(site)},
        sizes={"rows": site.sizes["rows"]},
        constants={
            "INPUTS": site.inputs,
            "OUTPUTS": site.outputs,
            "ACTIVATION": site.activation,
            "TRANSPOSED": site.transposed,
            "M": tiling.m,
            "N": tiling.n,
            "K": tiling.k,
            "STAGES": tiling.stages,
            "TMA": tiling.tma,
            "FEW_ROWS": few_rows,
            "FEW_M": few.m,
            "FEW_N": few.n,
            "FEW_K": few.k,
            "FEW_STAGES": few.stages,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=partial(programs, site, tiling, few, few_rows),
    )
