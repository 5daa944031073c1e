"""The two products of a LoRA term. A workgroup has one tile, and takes its tokens as the lanes of a vector."""

import functools
import math

from anychip.core.lora import TILE
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl import lora_tiles, native
from anychip.kernels.dsl.lora_tiles import GROUP
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value, at_most, fma
from anychip.kernels.features import FLOATS, one_of
from anychip.kernels.launch import Launch
from anychip.kernels.lora_sites import LoraExpand, LoraShrink, busy_tiles
from anychip.kernels.registry import register

_RANKS, _TEAM = 8, 16  # of a workgroup that shrinks, and the threads for each of those
_THREADS = 64  # of one that expands. Each has four columns.


@register(LoraShrink, "spirv", supports=[FLOATS])
def shrink(site: LoraShrink, family: Spirv) -> Launch:
    f, width = Shader(site.sizes, _RANKS * _TEAM, family.subgroup), 4 if site.dtype == "f32" else 8
    x, pool = (f.buffer(name, site.dtype, math.gcd(site.inputs, width)) for name in ("x", "pool"))
    tile_list, hidden = f.buffer("tile_list", "i32"), f.buffer("hidden", "f32")
    shares, blocks = len(site.widths) * site.splits, ceil_div(site.max_rank, _RANKS)
    count = None if site.inputs % width == 0 else site.inputs

    with f.workgroup(lora_tiles.busy(f) * (shares * blocks)) as group:
        share, top = group % shares, group // shares % blocks * _RANKS
        tile, lane = lora_tiles.listed(tile_list.index, group // (shares * blocks)), f.thread % _TEAM
        with f.when(top < tile.rank):
            row, start = top + f.thread // _TEAM, share % site.splits * site.depth
            left = (tile.first + at_most(row, tile.rank - 1)) * site.pool_width + share // site.splits * site.inputs
            for tokens, live in tile.groups(f):
                sums = [f.splat(0.0)] * GROUP
                for column in f.range(
                    start + lane * width, at_most(start + site.depth, site.inputs), _TEAM * width, sums
                ):
                    weights = pool.run(left, column, count, width)
                    runs = [x.run(token * site.inputs, column, count, width) for token in tokens]
                    for n, run in enumerate(runs):
                        for given, weight in zip(run.fours(), weights.fours(), strict=True):
                            sums[n] = fma(given, weight, sums[n])
                totals = f.fold(functools.reduce(Value.__add__, f.transposed(sums)), Value.__add__, _TEAM)
                for token, is_live, total in zip(tokens, live, f.parts(totals), strict=True):
                    with f.when(is_live & lane.equals(0) & (row < tile.rank)):
                        hidden.store((token * shares + share) * site.pitch + row, total)

    steps = TILE // GROUP * (site.depth // (_TEAM * width) + 2)
    config = f"{_TEAM} threads to {GROUP}x1, split {site.splits}"
    return f.finish("lora_shrink", config, lambda sizes: busy_tiles(sizes) * (shares * blocks), steps)


@register(LoraExpand, "spirv", supports=[FLOATS, one_of("activation", native.ACTIVATIONS), "gated", "wide_result"])
def expand(site: LoraExpand, _: Spirv) -> Launch:
    f, parts, alignment = Shader(site.sizes, _THREADS), len(site.widths), math.gcd(*site.pieces, 4)
    hidden, pool = f.buffer("hidden", "f32"), f.buffer("pool", site.dtype, math.gcd(alignment, parts * site.inputs))
    tile_list, across = f.buffer("tile_list", "i32"), site.across(4 * _THREADS)
    given = f.buffer("sums", site.result_dtype, alignment) if site.activation else None
    rank_list = f.buffer("rank_list", "i32").index if site.activation else None
    out, joined = f.buffer("out", site.result_dtype, alignment), f.shared((1 + site.gated) * site.pitch)
    others = ceil_div(f.size("tokens"), TILE) if site.activation else 0

    with f.workgroup((lora_tiles.busy(f) + others) * across) as group:
        tile = lora_tiles.any_tile(f, tile_list.index, rank_list, group // across)
        part, left, count = lora_tiles.columns(f, site, group % across, 4 * _THREADS)
        halves, column = lora_tiles.halves(site, part), f.thread * 4
        for tokens, live in tile.groups(f):
            for row in f.range(f.thread, tile.rank, _THREADS):
                for half, (its_part, _start) in enumerate(halves):
                    places = [(token * parts + its_part) * (site.splits * site.pitch) + row for token in tokens]
                    splits = [f.vector([hidden.load(at + n * site.pitch) for at in places]) for n in range(site.splits)]
                    joined.store(row + half * site.pitch, functools.reduce(Value.__add__, splits))
            f.barrier()
            terms = [f.splat(0.0)] * (GROUP * len(halves))
            for row in f.range(0, tile.rank, carry=terms):
                right = (tile.first + row) * site.pool_width + parts * site.inputs + left
                for half, (_part, start) in enumerate(halves):
                    weights = pool.four(right + start, column, count)
                    for n, each in enumerate(f.parts(joined.load(row + half * site.pitch)), half * GROUP):
                        terms[n] = fma(each, weights, terms[n])
            f.barrier()
            for n, token in enumerate(tokens):
                with f.when(live[n] & (column < count)):
                    sums = [
                        (given or out).four(token * sum(site.widths) + left + at, column, count) for _, at in halves
                    ]
                    y, *factors = map(Value.__add__, sums, terms[n::GROUP])
                    y = native.ACTIVATIONS[site.activation](y) if site.activation else y
                    out.put(token * site.outputs + left, column, count, [y * factors[0] if factors else y])

    steps = TILE // GROUP * (site.max_rank + ceil_div(site.max_rank, _THREADS) + 3)
    return f.finish("lora_expand", f"{_THREADS} threads", lambda sizes: site.all_tiles(sizes) * across, steps)
