"""Kahan's summation, for sums that are too long for one chain of additions.

Terms are added to a low part, as they would be to a plain sum. Now and then, a carry moves into a high part as much of
that as it can hold. So a short sum does no more work than it would anyway.
"""

import math

from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import fill
from anychip.kernels.dsl.values import Index, Value, where

SEGMENT = 4096  # terms between two carries, where they are added up in blocks


def carry(high: Value, low: Value) -> tuple[Value, Value]:
    total = high + low
    return total, where(abs(total) < math.inf, low - (total - high), 0.0)


def carry_all(highs: list[Value], lows: list[Value]) -> list[Value]:
    """The new high parts, and then the new low ones."""
    pairs = [carry(high, low) for high, low in zip(highs, lows, strict=True)]
    return [high for high, _ in pairs] + [low for _, low in pairs]


def ends_segment(first: Value, count: Index) -> Value:
    return (first + count) // SEGMENT > first // SEGMENT


def carry_before_slab(
    f: Function, lows: Buffer, highs: Buffer, count: Index, first: Value, extent: Index, depth: Index
) -> None:
    """Make the carry for `count` sums of `depth` terms, which are about to get `extent` more.

    The last slab finds them whole.
    """
    last = (first + extent).equals(depth)
    with f.when(f.value(depth) > SEGMENT):
        with f.when(first.equals(0)):
            fill(f, highs, count, 0)
        with f.when(last | ends_segment(first, extent)):
            for place in f.range(0, count, f.lanes):
                high, low = carry(highs.load(place), lows.load(place))
                highs.store(place, high)
                lows.store(place, where(last, high, low))
