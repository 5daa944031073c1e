"""The two products of a LoRA term. A task has one tile, and takes a few of its tokens at a time."""

from functools import partial

from anychip.core.target import VectorUnit
from anychip.kernels.dsl import elementary, lora_tiles
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.lora_tiles import GROUP
from anychip.kernels.dsl.values import at_most, fma
from anychip.kernels.features import FLOATS, one_of
from anychip.kernels.launch import Launch
from anychip.kernels.lora_sites import LoraExpand, LoraShrink, busy_tiles
from anychip.kernels.registry import register
from anychip.kernels.vector.pages import index_at

_RANKS, _COLUMNS = 2, 1024  # at a time, and of a task


@register(LoraShrink, "vector", supports=[FLOATS])
def shrink(site: LoraShrink, unit: VectorUnit) -> Launch:
    f, shares = Function(unit, site.sizes), len(site.widths) * site.splits
    x, pool, tile_list = f.input("x", site.dtype), f.input("pool", site.dtype), f.input("tile_list", "i32")
    hidden = f.result("f32")

    with f.task() as (share, number):
        tile, start = lora_tiles.listed(partial(index_at, tile_list), number), share % site.splits * site.depth
        depth = at_most(site.inputs - start, site.depth)
        for tokens, _ in tile.groups(f):
            for top in f.range(0, tile.rank, _RANKS):
                rows = [at_most(top + n, tile.rank - 1) for n in range(_RANKS)]
                left = pool + (tile.first * site.pool_width + share // site.splits * site.inputs + start)
                sums = [f.splat(0.0)] * (GROUP * _RANKS)
                for column, mask in f.vectors(depth, carry=sums, exact=site.inputs % f.lanes == 0):
                    weights = [left.load(row * site.pool_width + column, mask) for row in rows]
                    given = [x.load(token * site.inputs + start + column, mask) for token in tokens]
                    sums[:] = [fma(given[n // _RANKS], weights[n % _RANKS], each) for n, each in enumerate(sums)]
                for n, total in enumerate(sums):
                    hidden.store((tokens[n // _RANKS] * shares + share) * site.pitch + rows[n % _RANKS], total.sum())

    config = f"{GROUP}x{_RANKS}, split {site.splits}"
    return f.launch("vector.lora_shrink", config, lambda sizes: (shares, busy_tiles(sizes)))


@register(LoraExpand, "vector", supports=[FLOATS, one_of("activation", elementary.ACTIVATIONS), "gated", "wide_result"])
def expand(site: LoraExpand, unit: VectorUnit) -> Launch:
    f, parts = Function(unit, site.sizes), len(site.widths)
    hidden, pool, tile_list = f.input("hidden", "f32"), f.input("pool", site.dtype), f.input("tile_list", "i32")
    given = f.input("sums", site.result_dtype) if site.activation else None
    rank_list = partial(index_at, f.input("rank_list", "i32")) if site.activation else None
    out, joined = f.result(site.result_dtype), f.stack((1 + site.gated) * GROUP * site.pitch)

    with f.task() as (block, number):
        tile = lora_tiles.any_tile(f, partial(index_at, tile_list), rank_list, number)
        part, left, count = lora_tiles.columns(f, site, block, _COLUMNS)
        halves = lora_tiles.halves(site, part)
        for tokens, live in tile.groups(f):
            lines = [(token, its_part, start) for its_part, start in halves for token in tokens]
            for row in f.range(0, tile.rank):
                for n, (token, its_part, _) in enumerate(lines):
                    own = hidden + ((token * parts + its_part) * (site.splits * site.pitch) + row)
                    total = sum((own[split * site.pitch] for split in range(1, site.splits)), own[0])
                    joined.store(row * len(lines) + n, total)
            for column, mask in f.vectors(count, exact=all(width % f.lanes == 0 for width in site.pieces)):
                terms, at = [f.splat(0.0)] * len(lines), left + column
                for row in f.range(0, tile.rank, carry=terms):
                    right = pool + ((tile.first + row) * site.pool_width + parts * site.inputs + at)
                    weights = {start: right.load(start, mask) for _, start in halves}
                    terms[:] = [
                        fma(joined[row * len(lines) + n], weights[start], terms[n])
                        for n, (_, _, start) in enumerate(lines)
                    ]
                for n, token in enumerate(tokens):
                    with f.when(live[n]):
                        sums = (given or out) + (token * sum(site.widths) + at)
                        y, *factors = (sums.load(lines[k][2], mask) + terms[k] for k in range(n, len(lines), GROUP))
                        y = elementary.ACTIVATIONS[site.activation](y) if site.activation else y
                        out.store(token * site.outputs + at, y * factors[0] if factors else y, mask)

    config = f"{GROUP} tokens, {_COLUMNS} columns"
    return f.launch("vector.lora_expand", config, lambda sizes: (site.across(_COLUMNS), site.all_tiles(sizes)))
