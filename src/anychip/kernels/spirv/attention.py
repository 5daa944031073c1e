"""Attention with an online softmax. Only the scores of 32 queries and 32 keys exist at a time, in shared memory.

Eight threads share four queries. Each computes the scores of four keys, and then sums an eighth of the values' columns.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.kahan import carry_all
from anychip.kernels.dsl.native import ACTIVATIONS, exp
from anychip.kernels.dsl.shader import Memory, Shader
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, fma, where
from anychip.kernels.features import FLOATS, MASKS
from anychip.kernels.launch import (
    Declined,
    Launch,
    TripCount,
    decline_attention,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Attention, PagedAttention, PageStore, fill_marker

MAX_VALUE_SIZE = 256
BLOCK, SIDE = 32, 8
_SEGMENT = 16 * BLOCK  # keys between two carries
_STRIDES = ("offset", "batch", "head", "row")


@dataclass(frozen=True)
class Head:
    """The operands of one attention head."""

    buffers: Mapping[str, Memory]
    start: Callable[[str, Value], Value]  # of a row, in the buffer of that name
    queries: Value
    keys: Value
    lead: Index = 0  # keys that come before the first query
    softcap: float = 0.0


def strided(f: Shader, site: Attention | PagedAttention | PageStore, name: str, width: int) -> Memory:
    aligned = width % 4 == 0 and all(site.sizes[f"{name}_{stride}"].divisible_by(4) for stride in _STRIDES)
    return f.buffer(name, site.dtype, aligned)


def row_start(f: Shader, name: str, item: Index, head: Value, row: Value) -> Value:
    offset, by_item, by_head, by_row = (f.size(f"{name}_{stride}") for stride in _STRIDES)
    return head * by_head + row * by_row + item * by_item + offset


@register(Attention, "spirv", supports=[FLOATS, MASKS, "causal", "empty_rows=nan", "window", "fill"])
def flash_attention(site: Attention, _: Spirv) -> Launch | Declined:
    if declined := decline_attention(site, math.inf, MAX_VALUE_SIZE):
        return declined
    f = Shader(site.sizes, SIDE * SIDE)
    buffers = {name: strided(f, site, name, site.value_size if name == "v" else site.head_size) for name in "qkv"}
    buffers |= {"mask": f.buffer("mask", site.mask, False)} if site.mask else {}
    buffers["out"] = strided(f, site, "out", site.value_size)
    queries, keys = f.value(f.size("queries")), f.value(f.size("keys"))
    blocks = ceil_div(queries, BLOCK)

    with f.workgroup(blocks * site.heads * f.size("batch")) as tile:
        top, head, item = tile % blocks * BLOCK, tile // blocks % site.heads, tile // blocks // site.heads

        def start(name: str, row: Value) -> Value:
            return row_start(f, name, item, head // (site.heads // site.kv_heads) if name in ("k", "v") else head, row)

        attend(f, site, Head(buffers, start, queries, keys), top)

    by_block, known = steps_by_block(site), site.sizes["keys"].value
    steps = TripCount(by_block * (ceil_div(known or 0, BLOCK) + 2), None if known else "keys", by_block, BLOCK)
    return f.finish("attention", "32x32", lambda n: ceil_div(n["queries"], BLOCK) * site.heads * n["batch"], steps)


def steps_by_block(site: Attention) -> int:
    return int(ceil_div(site.head_size, 4) + 2 * BLOCK + 5)


def attend(f: Shader, site: Attention, head: Head, top: Value) -> None:
    q, k, v, out = (head.buffers[name] for name in ("q", "k", "v", "out"))
    mask, start, queries, keys = head.buffers.get("mask"), head.start, head.queries, head.keys
    shared, vectors = f.shared(BLOCK * (SIDE + 1)), ceil_div(site.value_size, 4 * SIDE)
    ty, tx = f.thread // SIDE, f.thread % SIDE
    mine = [top + ty * 4 + n for n in range(4)]

    def score(dot: Value, query: Value, key: Value) -> Value:
        dot, visible = dot * site.scale, key < keys
        dot = ACTIVATIONS["tanh"](dot * (1 / head.softcap)) * head.softcap if head.softcap else dot
        visible = visible & ~(key > query + head.lead) if site.causal else visible
        visible = visible & (key + site.window > query + head.lead) if site.window else visible
        if mask:
            row = start("mask", at_most(query, queries - 1))
            entry = mask.load(row + at_most(key, keys - 1) * f.size("mask_column"))
            if site.mask == "bool":
                dot = where(entry.equals(0), site.fill or -math.inf, dot)
            else:
                dot += entry
                dot = where(entry.equals(fill_marker(site.fill)), site.fill, dot) if site.fill else dot
        return where(visible, dot, -math.inf)

    def decayed(state: list[Value], peak: Value) -> tuple[Value, list[Value]]:
        """What to subtract from scores now that they reach `peak`, and the sums on that scale."""
        shift = where(peak.equals(-math.inf), 0.0, peak)  # until a key is visible, -inf - -inf would be NaN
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
            scores = [score(dot, query, key) for dot, query in zip(f.parts(dots[n]), mine, strict=True)]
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
            values = [v.four(row, (tx + n * SIDE) * 4, site.value_size) for n in range(vectors)]
            results = (fma(factors[n // vectors], values[n % vectors], total) for n, total in enumerate(sums[1:]))
            sums[:] = [sums[0] + weights, *results]
        f.barrier()
        return [*peak, *sums]

    begin = at_least(top + head.lead + 1 - site.window, 0) if site.window else 0
    end, cells = at_most(keys, top + head.lead + BLOCK) if site.causal else keys, 1 + 4 * vectors
    state = [f.splat(-math.inf), *[f.splat(0.0)] * (2 * cells)]  # the sums' high parts come before their low ones
    for opening in f.range(begin, end, _SEGMENT, state):
        lows = [state[0], *state[-cells:]]
        for first in f.range(opening, at_most(opening + _SEGMENT, end), BLOCK, lows):
            lows[:] = add_block(first, lows)
        state[:] = lows[0], *carry_all(decayed(state[:-cells], lows[0])[1], lows[1:])

    divisors = f.parts(where(state[1].equals(0.0), 1.0 if site.empty_rows == "zero" else math.nan, state[1]))
    for n, total in enumerate(state[2:-cells]):
        query, column = mine[n // vectors], (tx + n % vectors * SIDE) * 4
        with f.when(query < queries):
            out.put_four(start("out", query), column, site.value_size, total / divisors[n // vectors])
