# mypy: ignore-errors
"""Pooling and depthwise convolution, where each channel keeps to itself.

A program has N neighbouring elements of a line of the result, on each of LINES lines. Those share what they load.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.tiles import conclude


@triton.jit
def windows(
    x, weight, bias, residual, out, batch, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, KIND: tl.constexpr, UPRIGHT: tl.constexpr,
    ACTIVATION: tl.constexpr, ORDER: tl.constexpr, LINES: tl.constexpr, UNROLLED: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """DOWN and ACROSS are taps, stride, dilation and padding. `weight` is [taps, CHANNELS].

    An UPRIGHT image is a single line that is read as a single column. UNROLLED taps of a column are written out.
    Several LINES need a dilation of 1.
    """
    if UPRIGHT:
        height, width, out_height, out_width = width, height, out_width, out_height
    program, length = tl.program_id(0).to(tl.int64), tl.cast(out_width, tl.int64) * CHANNELS
    pieces, bands = (length + N - 1) // N, (out_height + LINES - 1) // LINES
    start, top, image = program % pieces * N, program // pieces % bands * LINES, program // pieces // bands
    element = (start - start // CHANNELS * CHANNELS).to(tl.int32) + tl.arange(0, N)  # `%` would hide the alignment
    channel, column = element % CHANNELS, (start // CHANNELS).to(tl.int32) + element // CHANNELS
    first_line, first_column, exists = top * DOWN[1] - DOWN[3], column * ACROSS[1] - ACROSS[3], column < out_width
    pitch = tl.cast(width, tl.int64) * CHANNELS
    x += (image * height + first_line) * pitch + first_column.to(tl.int64) * CHANNELS + channel

    OUTSIDE: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    totals = ()
    for _ in tl.static_range(LINES):
        totals += (tl.full((N,), OUTSIDE, tl.float32),)
    for step in range(DOWN[0] // UNROLLED * ACROSS[0]):
        first_tap, across = step // ACROSS[0] * UNROLLED, step % ACROSS[0] * ACROSS[2]
        inside = exists & ((first_column + across).to(tl.uint32) < width)
        for line in tl.static_range((LINES - 1) * DOWN[1] + UNROLLED):
            down = (first_tap + line) * DOWN[2]
            place = x + (down * pitch + tl.cast(across, tl.int64) * CHANNELS)
            values = tl.load(place, inside & ((first_line + down).to(tl.uint64) < height), OUTSIDE).to(tl.float32)
            updated = ()
            for n in tl.static_range(LINES):
                total = totals[n]
                if line >= n * DOWN[1] and line < n * DOWN[1] + UNROLLED:
                    tap = (first_tap + (line - n * DOWN[1])) * ACROSS[0] + step % ACROSS[0]
                    total = _combine(total, values, weight, tap * CHANNELS + channel, KIND)
                updated += (total,)
            totals = updated

    for n in tl.static_range(LINES):
        line, kept = image * out_height + top + n, exists & (top + n < out_height)
        place, at = line * length + start + tl.arange(0, N), (line * out_width + column, channel)
        result = totals[n] / (DOWN[0] * ACROSS[0]) if KIND == "mean" else totals[n]
        conclude(result, None, bias, residual, out, place, at, (kept, channel < CHANNELS), CHANNELS, ACTIVATION, ORDER)


@triton.jit
def _combine(total, values, weight, place, KIND: tl.constexpr):
    if KIND == "max":
        total = tl.maximum(total, values, tl.PropagateNan.ALL)
    elif KIND == "mean":
        total += values
    else:
        total = tl.fma(values, tl.load(weight + place).to(tl.float32), total)
    return total
