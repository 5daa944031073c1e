"""How a loop nest is divided among a GPU's programs: each has a block of turns of `down` by turns of `across`."""

import math
from dataclasses import dataclass

from anychip.core.dtypes import NUMPY
from anychip.core.shapes import Dim, parts
from anychip.core.sizes import ceil_div, power_of_two
from anychip.kernels.loops.indices import Index, Lookup
from anychip.kernels.loops.nest import Choice, LoopNest, Span
from anychip.kernels.triton.plan import PROCESSORS

PROGRAMS = 2 * PROCESSORS
_HELD = 8192  # elements of a block that stays in registers while it is reduced


@dataclass(frozen=True)
class Blocks:
    """`across` is empty in a nest with reductions, whose spans take its place one after another."""

    down: Span
    across: Span
    height: int
    width: int
    warps: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}, {self.warps} warps"


def choose(nest: LoopNest) -> Blocks:
    return _for_reductions(nest) if nest.reductions else _for_stores(nest)


def seam_of(choice: Choice, across: Span) -> int | None:
    """The turn at which it changes sides, if nothing but the one loop of `across` decides it."""
    return (Index.of(across.loops[0]) - choice.index).number if len(across.loops) == 1 else None


def _fit(nest: LoopNest, extent: Dim, most: int) -> int:
    """The longest block that leaves little of its last turn idle."""
    if not isinstance(extent, int):
        factor = parts(extent)[0]
        return min(max(factor & -factor, 128), most)
    lengths = (1 << n for n in range(most.bit_length() - 1, -1, -1))
    return next(n for n in lengths if ceil_div(extent, n) * n <= extent * (1.15 if n > 16 else 1.35))


def _for_stores(nest: LoopNest) -> Blocks:
    loops, total = nest.rows.loops, nest.estimate(nest.rows.count)
    if crossing := nest.crossing:
        down = Span((*(loop for loop in loops[:-1] if loop != crossing), crossing))
        width = min(power_of_two(nest.estimate(loops[-1].extent)), max(_fit(nest, loops[-1].extent, 64), 32))
        area = _area(nest, total, 4096)
        height = min(max(area // width, 16), power_of_two(nest.estimate(down.count)))
        return Blocks(down, Span(loops[-1:]), height, width, _warps(height * width, 16))
    item = min(NUMPY[store.dtype].itemsize for store in nest.stores)
    area = _area(nest, total, 2048 if item < 4 and nest.work < 100 else 1024 if nest.work < 200 else 512)
    most = 256 if _has_column_work(nest) or _looks_up_lines(nest) else area if _has_choices(nest) else 0
    seams = [seam_of(each, Span(loops[-1:])) or 1 for each in nest.expressions if isinstance(each, Choice)]
    most = part if len(seams) > 1 and (part := math.gcd(*seams, most)) >= 32 else most
    if width := most and _width(nest, min(most, area)):
        height = min(area // width, power_of_two(nest.estimate(Span(loops[:-1]).count)))
        return Blocks(Span(loops[:-1]), Span(loops[-1:]), height, width, _warps(height * width, 4))
    return Blocks(Span(), nest.rows, 1, area, _warps(area, 4))


def _width(nest: LoopNest, most: int) -> int:
    """That of a block of lines, or zero if a flat block is better than one so narrow."""
    extent = nest.rows.loops[-1].extent
    if isinstance(extent, int) and 8 < extent <= 16:
        return 16
    width = _fit(nest, extent, most)
    return width if width >= 32 or (width == 16 and parts(extent)[0] % 8) else 0


def _has_column_work(nest: LoopNest) -> bool:
    """Whether neighbouring lines load the same values, which a thread with several lines does once."""
    outer, inner = (None, None, *nest.rows.loops)[-2:]
    return bool(outer) and any(inner in load.loops and outer not in load.loops for load in nest.loads)


def _looks_up_lines(nest: LoopNest) -> bool:
    """Whether a whole line shares an index that is loaded. In a flat block, Triton could not tell that it does.

    In an enlargement, neighbouring lines have the same source, which a tall block then finds in the first cache.
    """
    outer, inner = (None, None, *nest.rows.loops)[-2:]
    atoms = (atom for index in nest.indices for atom in index.atoms)
    return bool(outer) and any(isinstance(atom, Lookup) and inner not in atom.loops for atom in atoms)


def _has_choices(nest: LoopNest) -> bool:
    return len(nest.rows.loops) > 1 and any(isinstance(each, Choice) for each in nest.expressions)


def _area(nest: LoopNest, total: int, most: int) -> int:
    """A small nest has smaller blocks, so that it reaches every processor."""
    if not isinstance(nest.rows.count, int):
        return min(most, 1024)
    return min(most, max(power_of_two(ceil_div(total, 2 * PROGRAMS)), 256), power_of_two(total))


def _warps(area: int, each: int) -> int:
    return min(max(area // (32 * each), 1), 4 if area <= 2048 else 8)


def _for_reductions(nest: LoopNest) -> Blocks:
    rows, counts = nest.estimate(nest.rows.count), [span.count for span in nest.spans]
    longest = power_of_two(max(map(nest.estimate, counts)))
    is_static = all(isinstance(count, int) for count in counts)
    held = _HELD if nest.work < 100 else _HELD // 4
    if nest.across:  # few warps, since each that shares a row adds to the time of combining their results
        height = min(max(2048 // longest, 32), 128, power_of_two(rows))
        width = longest if is_static and longest * height <= held else min(2048 // height, longest)
        each = 64 if nest.work < 24 and rows >= height * PROGRAMS else 32 if rows >= height * PROGRAMS else 8
        return Blocks(nest.rows, Span(), height, width, _warps(height * width, each))
    width = longest if is_static and longest <= held else 2048 if is_static else 128 if rows > 4096 else 1024
    ragged = width <= 128 and any(parts(count)[0] % 4 for count in counts)  # its rows are loaded an element at a time
    height = max(min((512 if ragged else 2048) // width, power_of_two(ceil_div(rows, PROGRAMS)), power_of_two(rows)), 1)
    return Blocks(nest.rows, Span(), height, width, _warps(height * width, 16 if ragged else 4))
