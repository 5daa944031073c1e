"""The tilings of the GEMMs, and the estimate of their times that ranks them."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.sites import Band
from anychip.kernels.triton.plan import PROCESSORS, is_hopper, is_rdna

FEW_ROWS = 16
FEWEST_ROWS = 8  # the narrow side of a tensor core's product
_BYTES = {"int8": 1, "fp8": 1, "16 bits": 2, "unpacked": 2, "tf32": 4, "split": 4, "f32": 4}
_SMALL, _MIDDLING = 1 << 19, 5 << 19  # sums in a product's result


@dataclass(frozen=True)
class Tiling:
    """The tile sizes, warps, pipeline stages and split-K factor of one GEMM configuration."""

    m: int  # rows
    n: int  # sums in a row
    k: int  # inputs
    warps: int
    stages: int
    split: int = 1  # programs that share a tile, each with a part of the inputs
    resident: int = 0  # programs that stay on each processor and load through TMA, or 0 for a program to a tile
    tma: bool = False  # it loads through TMA, with a program to a tile
    registers: int | None = None
    groups: int = 0  # of warps that share a tile in `hopper_matmul`, or 0 for another kernel
    by_warp: bool = False  # each warp multiplies for itself, with mma.sync, though there are enough for wgmma
    pieces: bool = False  # it splits f32 factors for the tensor cores

    @property
    def wgmma(self) -> bool:
        """Whether its warps multiply in groups of four, on a chip that can."""
        return self.warps >= 4 and not self.by_warp

    def __str__(self) -> str:
        if self.groups:
            return f"{self.m}x{self.n}, specialised warps{' in turn' * (self.groups == 1)}, {self.stages} stages"
        words = f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"
        words += f", split {self.split}" * (self.split > 1)
        words += f", {self.registers} registers" * bool(self.registers) + ", by warp" * self.by_warp
        words += ", in pieces" * self.pieces
        return words + ", TMA" * bool(self.resident or self.tma) + f" x{self.resident}" * (self.resident > 1)


@dataclass(frozen=True)
class GemmShape:
    """The shape and the operands of a GEMM, on which the choice of a tiling depends."""

    rows: int  # a typical number, where it is dynamic
    inputs: int
    sums: int  # in a row: twice the outputs of a gated layer
    kind: str  # what is multiplied: a key of `_BYTES`
    aligned: bool  # every row starts on 16 bytes. Others are loaded in small pieces.
    gathered: bool = False  # so TMA cannot load it
    gated: bool = False
    plain_result: bool = False  # it has 16 bits, and its rows start on 16 bytes
    nibbles: bool = False  # its weights have 4 bits

    def programs(self, tiling: Tiling, rows: Any) -> Any:
        if tiling.resident:
            return PROCESSORS * tiling.resident
        return ceil_div(rows, tiling.m) * ceil_div(self.sums, tiling.n) * tiling.split


_HOPPER = (
    Tiling(128, 256, 64, 8, 4, resident=1),
    Tiling(128, 256, 64, 8, 3, resident=1),  # for an epilogue that leaves no room for a fourth stage
    Tiling(128, 128, 64, 8, 5, resident=1),
    Tiling(128, 128, 64, 4, 3, resident=2),
    Tiling(128, 256, 64, 8, 3),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 64, 64, 4, 3),
    Tiling(256, 32, 32, 4, 4),
    Tiling(64, 128, 64, 4, 4),
    Tiling(64, 64, 64, 4, 4),
    Tiling(64, 32, 128, 4, 4),
    Tiling(16, 64, 128, 4, 4),
    Tiling(16, 32, 256, 4, 3),
)
_SPECIALISED = tuple(
    Tiling(m, n, 64, 4, stages, resident=1, groups=groups)
    for m, n, groups, stages in (
        (128, 256, 2, 4),  # which fits only with a gate
        (128, 256, 2, 3),
        (192, 128, 3, 4),
        (128, 128, 1, 5),
    )
)
_SPECIALISED_FP8 = tuple(
    Tiling(128, n, 64, 4, stages, resident=1, groups=2) for n, stages in ((256, 4), (256, 3), (128, 6))
)
_AMPERE = (Tiling(128, 128, 32, 4, 4), Tiling(128, 64, 32, 4, 4), Tiling(64, 64, 64, 4, 4), Tiling(64, 32, 128, 4, 4))
_AMD = (Tiling(128, 128, 64, 4, 2), Tiling(64, 64, 64, 4, 2), Tiling(32, 32, 64, 4, 2))  # within 64 KB
_RDNA = (Tiling(128, 128, 32, 8, 2), Tiling(64, 64, 32, 4, 2), Tiling(32, 32, 64, 4, 2))  # within 256 registers
_RDNA_IEEE = (Tiling(64, 64, 16, 8, 2), Tiling(32, 32, 16, 4, 2))
_RDNA_UNPACKING = (Tiling(128, 128, 32, 8, 2), Tiling(64, 64, 64, 4, 2), Tiling(16, 64, 128, 4, 2))
_UNALIGNED = (Tiling(128, 64, 32, 4, 3), Tiling(128, 32, 32, 4, 3), Tiling(64, 64, 32, 4, 3))
_IEEE = (Tiling(128, 64, 16, 4, 3), Tiling(32, 32, 32, 4, 3))  # no tensor cores
_SPLIT = (  # a step's sum takes as many registers as the total
    Tiling(64, 64, 32, 4, 3),
    Tiling(128, 32, 32, 4, 3),
    Tiling(64, 32, 32, 4, 3),
    Tiling(16, 64, 32, 4, 4),
)
_UNPACKING = (Tiling(128, 128, 64, 8, 3), Tiling(64, 64, 128, 4, 3), Tiling(16, 64, 256, 4, 3))
_UNPACKING_ON_HOPPER = (
    Tiling(128, 128, 128, 8, 3, tma=True),
    Tiling(128, 128, 128, 8, 2, tma=True),  # so that two fit on a processor, and one unpacks while the other multiplies
    Tiling(64, 128, 128, 8, 3, tma=True),
    Tiling(64, 64, 256, 4, 3, tma=True),
    Tiling(16, 64, 256, 4, 4, tma=True),
    Tiling(16, 64, 256, 2, 3),  # too few warps for wgmma. With mma.sync, int4 takes a fifth fewer instructions.
    Tiling(16, 32, 256, 2, 3),
    Tiling(16, 64, 512, 4, 3, tma=True),
    Tiling(16, 64, 256, 4, 3, by_warp=True),
    Tiling(8, 32, 256, 2, 3),
)
# Microseconds for 64 inputs of int4 on an H100, by m, n, k and stages: with a processor to itself, and sharing one.
_UNPACKING_PACES = {
    (128, 128, 64, 3): (1.0, 0.76),
    (128, 128, 128, 3): (0.68, 0.68),
    (128, 128, 128, 2): (0.95, 0.57),
    (64, 128, 128, 3): (0.6, 0.45),
    (64, 64, 128, 3): (0.45, 0.34),
    (64, 64, 256, 3): (0.24, 0.27),
}
SMALLEST = Tiling(32, 32, 32, 4, 2)  # always fits


def bands(sums: int, kind: str, chip: TritonChip, minimum: int = 1, nibbles: bool = False) -> list[Band]:
    """The bands of the rows, of which there are at least `minimum`."""
    fine = is_hopper(chip) and kind not in ("f32", "split")
    ends = [max(size // sums // 64 * 64, FEW_ROWS) for size in ((_SMALL, _MIDDLING) if fine else (_SMALL,))]
    ends += [FEW_ROWS] * (fine or kind == "unpacked") + [FEWEST_ROWS] * (fine and nibbles)
    return [
        Band(above or 0, maximum) for above, maximum in pairwise([0, *sorted({n for n in ends if n >= minimum}), None])
    ]


def typical(band: Band | None, minimum: int) -> int:
    """A typical number of rows, for a band or for all sizes."""
    if band is None or band.max_work is None:
        return max(8 * band.above if band else 16384, minimum)
    return minimum if band.above < minimum else round(math.sqrt(2 * band.above * band.max_work))


def ranked(product: GemmShape, chip: TritonChip) -> list[Tiling]:
    """The tilings that make sense for `product`, the likely quickest first."""
    tilings = [tiling for tiling in _family(product, chip) if _suits(tiling, product)]
    if is_hopper(chip) and product.aligned:
        splits = (replace(tiling, split=split) for tiling in tilings for split in (2, 4, 8))
        tilings += [tiling for tiling in splits if _worth_splitting(tiling, product)]
    tilings.sort(key=lambda tiling: microseconds(tiling, product))
    if product.kind == "unpacked" and product.rows <= FEW_ROWS:
        tilings.sort(key=lambda tiling: _for_streaming(tiling, product))
    elif product.kind == "unpacked" and is_hopper(chip):
        tilings.sort(key=lambda tiling: _unpacking_microseconds(tiling, product))
    tilings = list(dict.fromkeys([*tilings, SMALLEST]))
    if product.kind == "split":  # a tuner may find plain f32 quicker for a small product
        return [*(replace(tiling, pieces=True) for tiling in tilings), *ranked(replace(product, kind="f32"), chip)]
    return tilings


def _family(product: GemmShape, chip: TritonChip) -> tuple[Tiling, ...]:
    if is_rdna(chip):
        return {"f32": _RDNA_IEEE, "unpacked": _RDNA_UNPACKING}.get(product.kind, _RDNA[not product.aligned :])
    if product.kind == "f32":
        return _IEEE
    if product.kind == "split":
        return _SPLIT
    if product.kind == "unpacked":
        return _UNPACKING + _UNPACKING_ON_HOPPER * (is_hopper(chip) and product.aligned)
    if not product.aligned:
        return _UNALIGNED
    family: tuple[Tiling, ...] = _HOPPER if is_hopper(chip) else _AMD if chip.is_amd else _AMPERE
    if is_hopper(chip) and product.plain_result:
        family += {"16 bits": _SPECIALISED, "fp8": _SPECIALISED_FP8}.get(product.kind, ())
    return tuple(replace(tiling, k=2 * tiling.k // _BYTES[product.kind]) for tiling in family)  # the same bytes


def _suits(tiling: Tiling, product: GemmShape) -> bool:
    """Whether its tiles are not mostly padding."""
    if tiling.groups and (tiling.n, tiling.stages) == (256, 4) and not product.gated:
        return False
    if tiling.m > 192 and product.kind != "16 bits":
        return False
    if product.kind == "fp8" and not tiling.groups and (tiling.n > 128 or tiling.resident == 1):
        return False  # it pauses to add, so two must take turns
    if product.kind == "unpacked" and not product.nibbles and (tiling.k > 256 or not tiling.wgmma):
        return False
    if tiling.m <= FEW_ROWS:
        return product.rows <= (2 * FEW_ROWS if tiling.m == FEW_ROWS else FEWEST_ROWS)
    fits = tiling.m < 2 * max(product.rows, 64) and tiling.n < 2 * max(product.sums, 64)
    return fits and not (tiling.resident and product.gathered)


def _worth_splitting(tiling: Tiling, product: GemmShape) -> bool:
    maximum = (8 if tiling.m <= FEW_ROWS else 2) * PROCESSORS
    deep = product.inputs >= 2 * tiling.k * tiling.split
    return deep and not tiling.resident and tiling.n <= 128 and product.programs(tiling, product.rows) <= maximum


def microseconds(tiling: Tiling, product: GemmShape) -> float:
    """A tiling's estimated time.

    Fitted to 91 layers on an H100, where its choice takes 6% longer than the best, on average.

    A processor is limited by how fast it can load, so large tiles win for as long as there are enough of them.
    """
    processors = PROCESSORS if tiling.split < 4 else 120  # a large cluster leaves some unused
    turns = ceil_div(product.programs(replace(tiling, resident=0), product.rows), processors)
    steps, area = ceil_div(product.inputs, tiling.k * tiling.split), tiling.m * tiling.n
    step = tiling.k * (tiling.m + tiling.n) * _BYTES[product.kind] / 7e4
    step += tiling.k * area / 1.5e5 * (product.kind == "f32")  # without tensor cores, multiplying takes time too
    step += tiling.k * area / 9e5 * (product.kind == "split")
    step *= 1 if not tiling.resident else 0.96 if product.kind == "16 bits" else 0.85  # TMA loads more cheaply
    start = (0.24 if tiling.groups else 0.62) * bool(tiling.resident) + (tiling.split > 1) * (1.1 + area / 7500)
    overlaps = tiling.groups in (1, 3) or (area <= 128 * 128 and tiling.resident != 1)  # its epilogue with other work
    end = area * (1.1e-4 * turns + 3.1e-5 * (1 if overlaps else turns))
    return float(start + steps * max(turns * step, 0.26) + end)


def _unpacking_microseconds(tiling: Tiling, product: GemmShape) -> float:
    """The estimated time on quantized weights. Unpacking sets the pace, and not loading."""
    alone, sharing = _UNPACKING_PACES.get((tiling.m, tiling.n, tiling.k, tiling.stages), (math.inf, math.inf))
    turns = ceil_div(product.programs(tiling, product.rows), PROCESSORS if tiling.split < 4 else 120)
    start = (tiling.split > 1) * (1.1 + tiling.m * tiling.n / 2500)
    return start + product.inputs / (64 * tiling.split) * max(alone, turns * sharing)


def _for_streaming(tiling: Tiling, product: GemmShape) -> tuple[float, ...]:
    """A rank for few rows of quantized weights, which take as long as reading and unpacking them.

    Two programs on a processor hide each other's waits, so the least split that gives about that many is best. Where
    there are no more than two, long steps through TMA wait less, if there are enough to repay its descriptors.
    The narrowest tiles are left whole only if that gives four.
    """
    programs = product.programs(tiling, product.rows)
    long_steps = product.nibbles and programs <= 2 * PROCESSORS and product.inputs >= 8192 * tiling.split
    enough = 4 * PROCESSORS if (tiling.m, tiling.split) == (FEWEST_ROWS, 1) else 3 * PROCESSORS // 2
    missing = max(enough - programs, 0)
    wide = product.nibbles and tiling.m == FEW_ROWS and product.sums > 64 * PROCESSORS
    time = _busiest_microseconds(tiling, product) if wide else 0
    short_steps = not (long_steps and tiling.k > 256)
    return tiling.m, missing, short_steps, time, tiling.split, -tiling.n, tiling.tma, tiling.warps


def _busiest_microseconds(tiling: Tiling, product: GemmShape) -> float:
    """The estimated time of the busiest warp scheduler.

    16 rows of int4 wait for whichever of a processor's four schedulers gets most warps. Fitted on an H100.
    """
    if tiling.wgmma:
        return math.inf
    warps = ceil_div(ceil_div(product.programs(tiling, product.rows), PROCESSORS) * tiling.warps, 4)
    each = tiling.n // tiling.warps  # sums of a warp. With fewer, it reads the inputs as often for less.
    work = warps * each * product.inputs / (8192 * tiling.split)
    return float(work * (1 if each == 32 else 1.05) + 2.5 * (tiling.split - 1))
