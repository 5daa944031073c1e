"""Paged attention for spans of one token, whose keys are shared out among workgroups (flash decoding).

A workgroup takes four heads that share their keys, one in each lane of a vector, through every so-manieth block of
keys. It leaves a *part* for each head: a vector with its peak and its weights' sum, and then its sums of values.
"""

import math
from typing import Any

from anychip.core.paging import PAGE
from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, fma, where
from anychip.kernels.launch import Launch, Sizes, TripCount
from anychip.kernels.sites import PagedAttention
from anychip.kernels.spirv.fp8_pages import Fp8Pages
from anychip.kernels.spirv.heads import Head, shift_for, with_sink
from anychip.kernels.spirv.paged_options import PagedOptions
from anychip.kernels.spirv.pages import cached_row
from anychip.kernels.spirv.strides import row_start, strided

_BLOCK = 64  # keys, and threads
_MAX_PARTS, _UNROLLED = 32, 8


def _count_parts(spans: Any) -> Any:
    return (_MAX_PARTS - 1) // spans + 1


def _first_key(site: PagedAttention, position: Value) -> Index:
    return at_least(position + 1 - site.window, 0) if site.window else 0


def split_keys(site: PagedAttention, family: Spirv) -> Launch:
    f, width, group = Shader(site.sizes, _BLOCK, family.subgroup), site.head_size, site.heads // site.kv_heads
    vectors, quartets = ceil_div(width, 4), ceil_div(group, 4)
    columns = min(power_of_two(vectors), _BLOCK)  # threads that share a key's values. The others take other keys.
    own_vectors = [f.thread % columns + n for n in range(0, vectors, columns)]
    q = strided(f, site, "q", width)
    coded = Fp8Pages(f, site.kv_heads, width) if site.cache == "fp8" else None
    read = coded.codes if coded else f.buffer("cache", site.dtype, math.gcd(width, 4)).four
    positions, starts, table, spans = (f.buffer(name, "i32") for name in ("positions", "starts", "table", "span_list"))
    options = PagedOptions(f, site)
    f.buffer("out", site.dtype)
    partials, count = f.buffer("partials", "f32", 4), _count_parts(f.value(f.size("spans")))
    queries, weights, rows = f.shared(4 * vectors), f.shared(_BLOCK), f.shared(_BLOCK, False, "i32")

    with f.workgroup(count * f.size("spans") * (site.kv_heads * quartets)) as tile:
        kv_head, quartet, rest = (
            tile % site.kv_heads,
            tile // site.kv_heads % quartets,
            tile // (site.kv_heads * quartets),
        )
        span, part = rest // count, rest % count
        token, heads = spans.index(2 * span), [kv_head * group + at_most(quartet * 4 + n, group - 1) for n in range(4)]
        position, pages = positions.index(token), starts.index(token)
        begin = part * _BLOCK + _first_key(site, position)
        end = options.keys(token, position + 1)
        plain = Head(f, site.unpaged(), {}, lambda _, row: row, f.value(1), end, position)
        scorers = [options.applied(plain, head, token) for head in heads]

        with f.when(spans.index(2 * span + 1).equals(1) & (begin < end)):
            for vector in own_vectors:
                with f.when((f.thread < columns) & (vector < vectors)):
                    fours = [q.four(row_start(f, "q", 0, head, token), vector * 4, width) for head in heads]
                    for n, column in enumerate(f.transposed(fours)):
                        queries.store(vector * 4 + n, column)
            # The peaks, the weights' sums, and for each of its vectors each head's values.
            state = [f.splat(-math.inf), *[f.splat(0.0)] * (1 + 4 * len(own_vectors))]
            for turn in f.range(0, ceil_div(end - begin, count * _BLOCK), 1, state):
                key = begin + turn * count * _BLOCK + f.thread
                k_row, v_row = (
                    cached_row(table, pages, site.kv_heads, name, kv_head, at_most(key, end - 1)) for name in "kv"
                )
                k_start, v_start = (coded.first_word(row) if coded else row * width for row in (k_row, v_row))
                scales = coded.scales(k_row) if coded else None
                f.barrier()
                dots = [f.splat(0.0)]
                for first in f.range(0, vectors, step := math.gcd(vectors, 2 * _UNROLLED), dots):
                    fours = [read(k_start, (first + n) * 4, width) for n in range(step)]
                    for n, factor in enumerate(factor for four in fours for factor in f.parts(four)):
                        dots[0] = fma(factor, queries.load(first * 4 + n), dots[0])
                dots[0] = dots[0] * scales[0] if scales else dots[0]
                scores = f.vector(
                    [each.score(dot, f.value(0), key) for each, dot in zip(scorers, f.parts(dots[0]), strict=True)]
                )
                peak = f.fold(at_least(state[0], scores), at_least, _BLOCK)
                shift = shift_for(peak)
                decay, own = exp(state[0] - shift), exp(scores - shift)
                weights.store(f.thread, own * scales[1] if scales else own)
                rows.store(f.thread, v_start.cast("index_cast", "i32"))
                f.barrier()
                sums = [f.splat(0.0)] * (4 * len(own_vectors))
                for first in f.range(0, columns, step := min(columns, _UNROLLED), sums):
                    keys = [f.thread // columns * columns + first + n for n in range(step)]
                    loaded = [[read(rows.index(each), n * 4, width) for n in own_vectors] for each in keys]
                    for each, fours in zip(keys, loaded, strict=True):
                        factors = f.parts(weights.load(each))
                        sums[:] = [fma(factors[n % 4], fours[n // 4], total) for n, total in enumerate(sums)]
                state[:] = (
                    peak,
                    fma(state[1], decay, own),
                    *map(fma, state[2:], f.parts(decay) * len(own_vectors), sums),
                )
            totals = f.parts(f.fold(state[1], Value.__add__, _BLOCK))
            for n, (head, peak, total) in enumerate(zip(heads, f.parts(state[0]), totals, strict=True)):
                place, exists = (rest * site.heads + head) * (vectors + 1), quartet * 4 + n < group
                for vector, its_sums in zip(own_vectors, state[2 + n :: 4], strict=True):
                    values = f.fold(its_sums, Value.__add__, _BLOCK // columns, columns)
                    with f.when(exists & (f.thread < columns) & (vector < vectors)):
                        partials.store(place + 1 + vector, values)
                with f.when(exists & f.thread.equals(0)):
                    partials.store(place, f.vector([peak, total, peak, total]))

    def parts(sizes: Sizes) -> Any:
        return _count_parts(sizes["spans"]) * sizes["spans"]

    f.size("entries")  # which bound the keys
    by_block = vectors + columns // _UNROLLED + 5
    return f.finish(
        "paged_attention",
        f"{_BLOCK} keys at a time, shared out",
        lambda n: parts(n) * (site.kv_heads * quartets),
        TripCount(2 * by_block, "entries", by_block, _BLOCK // PAGE),
        lambda n: parts(n) * (site.heads * (vectors + 1) * 16),
    )


def join_parts(site: PagedAttention) -> Launch:
    """A thread has four columns of a head."""
    f, width, vectors = Shader(site.sizes, _BLOCK), site.head_size, ceil_div(site.head_size, 4)
    partials, positions, spans = (
        f.buffer("partials", "f32", 4),
        f.buffer("positions", "i32"),
        f.buffer("span_list", "i32"),
    )
    options = PagedOptions(f, replace(site, distances=0))
    out, count = f.buffer("out", site.dtype, math.gcd(width, 4)), _count_parts(f.value(f.size("spans")))
    threads = f.value(f.size("spans")) * (site.heads * vectors)

    with f.workgroup(ceil_div(threads, _BLOCK)) as group, f.when((number := group * _BLOCK + f.thread) < threads):
        vector, head, span = number % vectors, number // vectors % site.heads, number // vectors // site.heads
        with f.when(spans.index(2 * span + 1).equals(1)):
            position = positions.index(token := spans.index(2 * span))
            used = at_most(ceil_div(options.keys(token, position + 1) - _first_key(site, position), _BLOCK), count)
            state = [f.scalar(-math.inf), f.scalar(0.0), f.splat(0.0)]
            for part in f.range(0, used, 1, state):
                place = ((span * count + part) * site.heads + head) * (vectors + 1)
                (its_peak, total, *_), values = f.parts(partials.load(place)), partials.load(place + 1 + vector)
                shift = shift_for(peak := at_least(state[0], its_peak))
                decay, weight = exp(state[0] - shift), exp(its_peak - shift)
                state[:] = peak, state[1] * decay + total * weight, state[2] * decay + values * weight
            total = with_sink(state[1], state[0], options.sink(head))
            divisor = where(total.equals(0.0), 1.0, total)
            out.put((token * site.heads + head) * width, vector * 4, width, [state[2] / divisor])

    config = "four columns to a thread"
    return f.finish(
        "join_parts", config, lambda n: ceil_div(n["spans"] * (site.heads * vectors), _BLOCK), _MAX_PARTS + 1
    )
