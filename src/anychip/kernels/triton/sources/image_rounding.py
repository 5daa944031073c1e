# mypy: ignore-errors
"""`rounding` with one scale for each image, in two passes. A program has ROWS rows of one image."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.rounding import nearest, scale_for


@triton.jit
def image_rounding(
    x, multipliers, row_scales, out, codes, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr, LEAST_PEAK: tl.constexpr,
):  # fmt: skip
    """The first pass has no `codes`. It leaves each program's scale at the start of its image's part of `out`."""
    blocks = (rows + ROWS - 1) // ROWS
    image, number = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    start, count = (image * rows + number * ROWS) * WIDTH, tl.minimum(rows - number * ROWS, ROWS) * WIDTH
    peaks = tl.zeros((BLOCK,), tl.int32)  # as bits, among which NaN is the greatest
    if codes is None:
        for first in range(0, count, BLOCK):
            sizes = tl.abs(_load(x + start, multipliers, first + tl.arange(0, BLOCK), count, WIDTH))
            peaks = tl.maximum(peaks, sizes.to(tl.int32, bitcast=True))
        tl.store(out + image * rows + number, scale_for(peaks, LARGEST, LEAST_PEAK))
    else:
        for first in range(0, blocks, BLOCK):
            other = first + tl.arange(0, BLOCK)
            scales = tl.abs(tl.load(row_scales + image * rows + other, other < blocks, 0))
            peaks = tl.maximum(peaks, scales.to(tl.int32, bitcast=True))
        scale = tl.max(peaks).to(tl.float32, bitcast=True)
        tl.store(out + image, scale, number == 0)
        for first in range(0, count, BLOCK):
            place = first + tl.arange(0, BLOCK)
            level = _load(x + start, multipliers, place, count, WIDTH) / scale
            tl.store(codes + start + place, nearest(level, "int8").to(tl.int8), place < count)


@triton.jit
def _load(start, multipliers, place, count, WIDTH: tl.constexpr):
    values = tl.load(start + place, place < count, 0).to(tl.float32)
    if multipliers is not None:
        values *= tl.load(multipliers + place % WIDTH)
    return values
