"""Attention with an online softmax, for any device. The scores of 32 queries and 32 keys are in shared memory.

Eight threads share four queries. Each computes the scores of four keys, and then sums an eighth of the values' columns.
"""

import math

from anychip.core.sizes import ceil_div
from anychip.kernels.dsl.kahan import carry_all
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.values import Value, at_least, at_most, fma
from anychip.kernels.sites import Attention
from anychip.kernels.spirv.heads import Head, Walk, shift_for

BLOCK, SIDE = 32, 8
_SEGMENT = 16 * BLOCK  # keys between two carries


def tiled_walk(site: Attention) -> Walk:
    return Walk("32x32", SIDE * SIDE, 0, 4, BLOCK, BLOCK, ceil_div(site.head_size, 4) + 2 * BLOCK + 5, _attend)


def _attend(head: Head, top: Value) -> None:
    (q, k, v), out = map(head.source, "qkv"), head.buffers["out"]
    f, site, start, queries, keys = head.f, head.site, head.start, head.queries, head.keys
    shared, vectors = f.shared(BLOCK * (SIDE + 1)), ceil_div(site.value_size, 4 * SIDE)
    ty, tx = f.thread // SIDE, f.thread % SIDE
    mine = [top + ty * 4 + n for n in range(4)]

    def decayed(state: list[Value], peak: Value) -> tuple[Value, list[Value]]:
        """What to subtract from scores now that they reach `peak`, and the sums on that scale."""
        shift = shift_for(peak)
        decays = f.parts(decay := exp(state[0] - shift))
        return shift, [state[1] * decay, *(total * decays[n // vectors] for n, total in enumerate(state[2:]))]

    def add_block(first: Value, state: list[Value]) -> list[Value]:
        """`state` is the peaks and the weights' sums of the four queries, and then each query's vectors of results."""
        theirs, dots = [first + tx * 4 + n for n in range(4)], [f.splat(0.0)] * 4
        q_rows = [start("q", at_most(query, queries - 1)) for query in mine]
        k_rows = [start("k", at_most(key, keys - 1)) for key in theirs]
        for depth in f.range(0, site.head_size, 4, dots):
            columns = f.transposed([q.four(row, depth, site.head_size) for row in q_rows])
            for n, row in enumerate(k_rows):
                for factor, column in zip(f.parts(k.four(row, depth, site.head_size)), columns, strict=True):
                    dots[n] = fma(factor, column, dots[n])
        for n, key in enumerate(theirs):
            scores = [head.score(dot, query, key) for dot, query in zip(f.parts(dots[n]), mine, strict=True)]
            shared.store((tx * 4 + n) * (SIDE + 1) + ty, f.vector(scores))
        f.barrier()

        count, peak = at_most(keys - first, BLOCK), state[:1]
        for key in f.range(0, count, 1, peak):
            peak[0] = at_least(peak[0], shared.load(key * (SIDE + 1) + ty))
        shift, sums = decayed(state, peak[0])
        for key in f.range(0, count, 1, sums):
            factors, row = (
                f.parts(weights := exp(shared.load(key * (SIDE + 1) + ty) - shift)),
                start("v", first + key),
            )
            values = [v.four(row, (tx + n * SIDE) * 4, head.columns) for n in range(vectors)]
            results = (fma(factors[n // vectors], values[n % vectors], total) for n, total in enumerate(sums[1:]))
            sums[:] = [sums[0] + weights, *results]
        f.barrier()
        return [*peak, *sums]

    (begin, end), cells = head.visible_keys(top, BLOCK), 1 + 4 * vectors
    state = [f.splat(-math.inf), *[f.splat(0.0)] * (2 * cells)]  # the sums' high parts come before their low ones
    for opening in f.range(begin, end, _SEGMENT, state):
        lows = [state[0], *state[-cells:]]
        for first in f.range(opening, at_most(opening + _SEGMENT, end), BLOCK, lows):
            lows[:] = add_block(first, lows)
        state[:] = lows[0], *carry_all(decayed(state[:-cells], lows[0])[1], lows[1:])

    divisors = f.parts(head.divisor(state[1], state[0]))
    for n, total in enumerate(state[2:-cells]):
        query, column = mine[n // vectors], (tx + n % vectors * SIDE) * 4
        with f.when(query < queries):
            out.put(start("out", query), column, head.columns, [total / divisors[n // vectors]])
