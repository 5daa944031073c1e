# mypy: ignore-errors
"""Pooling and depthwise convolution, where each channel keeps to itself. A program has M pixels and N channels."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.tiles import finish


@triton.jit
def windows(
    x, weight, bias, residual, out, batch, height, width, out_height, out_width,
    CHANNELS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, KIND: tl.constexpr,
    ACTIVATION: tl.constexpr, ORDER: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """DOWN and ACROSS are taps, stride, dilation and padding. `weight` is [taps, CHANNELS]."""
    BLOCKS: tl.constexpr = (CHANNELS + N - 1) // N
    rows, top, left = batch * out_height * out_width, tl.program_id(0) // BLOCKS * M, tl.program_id(0) % BLOCKS * N
    row = tl.minimum(top + tl.arange(0, M), rows - 1)[:, None]
    channel = left + tl.arange(0, N)[None, :]
    first_line = row // out_width % out_height * DOWN[1] - DOWN[3]
    first_column = row % out_width * ACROSS[1] - ACROSS[3]
    image = (row // (out_width * out_height)).to(tl.int64)
    x += ((image * height + first_line) * width + first_column) * CHANNELS + channel

    OUTSIDE: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    total = tl.full((M, N), OUTSIDE, tl.float32)
    for line in range(DOWN[0]):
        for column in range(ACROSS[0]):
            down, across = line * DOWN[2], column * ACROSS[2]
            inside = ((first_line + down).to(tl.uint32) < height) & ((first_column + across).to(tl.uint32) < width)
            place = x + (tl.cast(down, tl.int64) * width + across) * CHANNELS
            values = tl.load(place, inside & (channel < CHANNELS), OUTSIDE).to(tl.float32)
            if KIND == "max":
                total = tl.maximum(total, values, tl.PropagateNan.ALL)
            elif KIND == "mean":
                total += values
            else:
                tap = weight + (line * ACROSS[0] + column) * CHANNELS
                total += values * tl.load(tap + channel, channel < CHANNELS).to(tl.float32)
    if KIND == "mean":
        total /= DOWN[0] * ACROSS[0]
    finish(total, bias, residual, out, top, left, rows, CHANNELS, CHANNELS, ACTIVATION, ORDER)
