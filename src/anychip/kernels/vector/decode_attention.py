"""Attention for one query, as in decoding, where a lane for each query would leave the vectors nearly empty."""

import math

from anychip.core.sizes import round_up
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.kahan import SEGMENT, carry_all
from anychip.kernels.dsl.values import Value, at_least, at_most, fma, where
from anychip.kernels.vector.heads import LOWEST, Head, exp_below

KEYS = 32  # in a block


def attend_one_query(head: Head, query: Value) -> None:
    """A row of q, k or v is one wide vector, and so is a block of scores."""
    f, site = head.f, head.site
    scores = f.stack(KEYS).by(KEYS)
    added = f.stack(KEYS).by(KEYS) if head.mask else None
    head_lanes, value_lanes = (round_up(size, f.lanes) for size in (site.head_size, site.value_size))
    in_head, in_value = f.first_lanes(site.head_size, head_lanes), f.first_lanes(site.value_size, value_lanes)

    q = head.q.row(query).by(head_lanes).load(0, in_head)
    begin, keys = head.seen_by(query, 1)

    def add_block(first: Value, count: Value, before: Value, totals: Value, result: Value) -> list[Value]:
        for key in f.range(0, count):
            scores.store(key, (q * head.k.row(first + key).by(head_lanes).load(0, in_head)).sum())
        if added:
            head.read_mask(query, first, count, added)
        block = head.masked(scores.load(), added.load()) if added else head.scaled(scores.load())
        block = where(f.first_lanes(count, KEYS), block, -math.inf)

        maximum = at_least(before, block.fold(at_least))
        weights, decay = exp_below(block, maximum), _decay(f, before, maximum)
        scores.store(0, weights)
        sums = [f.splat(0, value_lanes)]
        for key in f.range(0, count, carry=sums):
            sums[0] = fma(scores[key], head.v.row(first + key).by(value_lanes).load(0, in_value), sums[0])
        return [maximum, fma(totals, decay, weights), fma(result, decay, sums[0])]

    # The greatest score, the high parts of the weights' totals and of the result, and then their low parts.
    state = [f.constant(LOWEST, q.type.scalar), *[f.splat(0, KEYS), f.splat(0, value_lanes)] * 2]
    for start in f.range(begin, keys, SEGMENT, carry=state):
        lows = [state[0], *state[3:]]
        for first in f.range(start, at_most(start + SEGMENT, keys), KEYS, carry=lows):
            lows[:] = add_block(first, at_most(keys - first, KEYS), *lows)
        decay = _decay(f, state[0], lows[0])
        state[:] = lows[0], *carry_all([high * decay for high in state[1:3]], lows[1:])

    totals, result = state[1:3]
    head.out.row(query).store(0, result * head.normaliser(totals.sum()), in_value)


def _decay(f: Function, before: Value, maximum: Value) -> Value:
    return exp_below(f.splat(0, 1) + before, maximum).sum()
