"""Attention for one query, as in decoding, where a lane for each query would leave the vectors nearly empty.

It reads each key and value once, so memory sets its speed. While it reads a row, it prefetches that of the next block.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from anychip.core.paging import PAGE
from anychip.core.sizes import round_up
from anychip.kernels.dsl.buffers import BYTES, CACHE_LINE, FP8_FACTOR, Buffer, Matrix
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.kahan import SEGMENT, carry_all
from anychip.kernels.dsl.values import Value, at_least, at_most, fma, shuffle, where
from anychip.kernels.vector.heads import LOWEST, Head, Rows, exp_below

KEYS = 4 * PAGE  # in a block


def attend_one_query(head: Head, query: Value) -> None:
    for keys, values in head.stored():
        _attend(head, query, keys, values)


def _attend(head: Head, query: Value, k: Rows, v: Rows) -> None:
    """A row of v is one wide vector, and so is a block of scores."""
    f, site, lanes = head.f, head.site, head.f.lanes
    scores, products = f.stack(KEYS).by(KEYS), Matrix(f.stack(KEYS * lanes), lanes)
    added = f.stack(KEYS).by(KEYS) if head.mask else None
    value_lanes = round_up(site.value_size, lanes)
    in_value = f.first_lanes(site.value_size, value_lanes)
    q, (begin, end) = _registers(f, head.q.row(query), site.head_size), map(f.value, head.seen_by(query, 1))

    def rows(stored: Rows, width: int, first: Value, carry: list[Value]) -> Iterator[tuple[Value, Buffer]]:
        """A loop over a block's visible keys. Only the first row of each page is looked up."""
        operand = stored.elements
        for top in f.range(first, at_most(first + KEYS, end), PAGE, carry):
            start, ahead = operand.row(top), operand.row(top + KEYS)
            for row in f.range(at_least(begin - top, 0), at_most(end - top, PAGE), 1, carry):
                for column in range(0, width, CACHE_LINE // BYTES[ahead.dtype]):
                    ahead.prefetch(row * operand.pitch + column)
                yield top - first + row, start + row * operand.pitch

    def scaled(block: Value, stored: Rows, first: Value) -> Value:
        """Times the scales of the block's rows, if they have those. The lanes of hidden keys may get anything."""
        if stored.scales is None:
            return block
        for top in range(0, KEYS, PAGE):
            stored.scales.row(first + KEYS + top).prefetch(0)
        last_page = (end - 1) // PAGE * PAGE
        pages = [stored.scales.row(at_most(first + top, last_page)).by(2 * PAGE).load() for top in range(0, KEYS, PAGE)]
        low, high = (shuffle(a, b, range(stored.half, 4 * PAGE, 2)) for a, b in (pages[:2], pages[2:]))
        return block * FP8_FACTOR * shuffle(low, high, range(KEYS))

    def add_block(first: Value, before: Value, totals: Value, result: Value) -> list[Value]:
        count = at_most(end - first, KEYS)
        for key, row in rows(k, site.head_size, first, []):
            (x, y), *others = zip(q, _registers(f, row, site.head_size), strict=True)
            products.row(key).store(0, reduce(lambda total, pair: fma(pair[0], pair[1], total), others, x * y))
        for key in f.range(0, count, lanes):
            scores.store(key, _sums([products.row(key + n).load() for n in range(lanes)]))
        if added:
            head.read_mask(query, first, count, added)
        block = head.masked(scores.load(), added.load()) if added else head.scaled(scaled(scores.load(), k, first))
        if head.bias:
            block += head.bias_at(0 - f.positions(first - query - head.lead, KEYS))
        block = where(f.first_lanes(count, KEYS) & ~f.first_lanes(begin - first, KEYS), block, -math.inf)

        maximum = at_least(before, block.fold(at_least))
        weights, decay = exp_below(block, maximum), _decay(f, before, maximum)
        scores.store(0, scaled(weights, v, first))
        sums = [f.splat(0, value_lanes)]
        for key, row in rows(v, site.value_size, first, sums):
            sums[0] = fma(scores[key], row.by(value_lanes).load(0, in_value), sums[0])
        parts = (shuffle(weights, weights, range(start, start + lanes)) for start in range(0, KEYS, lanes))
        return [maximum, fma(totals, decay, reduce(Value.__add__, parts)), fma(result, decay, sums[0])]

    # The greatest score, the high parts of the weights' totals and of the result, and then their low parts.
    state = [f.scalar(LOWEST), *[f.splat(0), f.splat(0, value_lanes)] * 2]
    for start in f.range(begin // PAGE * PAGE, end, SEGMENT, carry=state):
        lows = [state[0], *state[3:]]
        for first in f.range(start, at_most(start + SEGMENT, end), KEYS, carry=lows):
            lows[:] = add_block(first, *lows)
        decay = _decay(f, state[0], lows[0])
        state[:] = lows[0], *carry_all([high * decay for high in state[1:3]], lows[1:])

    maximum, totals, result = state[:3]
    head.out.row(query).store(0, result * head.normaliser(f.splat(0, 1) + totals.sum(), maximum).sum(), in_value)


def _registers(f: Function, row: Buffer, width: int) -> list[Value]:
    starts = range(0, width, f.lanes)
    return [row.load(n, f.first_lanes(width - n, f.lanes) if n + f.lanes > width else None) for n in starts]


def _sums(vectors: Sequence[Value]) -> Value:
    """The sum of each vector, in the lanes of one. That takes two shuffles for each, where one sum takes many."""
    evens, odds = (range(side, 2 * len(vectors), 2) for side in (0, 1))
    while len(vectors) > 1:
        vectors = [shuffle(a, b, evens) + shuffle(a, b, odds) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _decay(f: Function, before: Value, maximum: Value) -> Value:
    return exp_below(f.splat(0, 1) + before, maximum).sum()
