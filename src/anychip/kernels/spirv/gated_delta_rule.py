"""The gated delta rule. A workgroup takes 16 columns of one head's state along a run, and keeps them in registers.

A thread has four of those columns, in some neighbouring rows. All of a token's sums over rows are taken from the old
state, so that the threads exchange them together.
"""

import math

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.runs import Run
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value, fma, sqrt
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined, Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import L2_EPSILON, GatedDeltaRule
from anychip.kernels.spirv.strides import row_start, strided

_ACROSS = 4  # threads that share a row
_MAX_KEY_SIZE = 512


@register(GatedDeltaRule, "spirv", supports=[FLOATS, "normalizes"])
def gated_delta_rule(site: GatedDeltaRule, family: Spirv) -> Launch | Declined:
    depth, width = site.key_size, site.value_size
    if depth > _MAX_KEY_SIZE:
        return Declined(f"keys of up to {_MAX_KEY_SIZE} elements are covered, not of {depth}")
    f = Shader(site.sizes, max(family.subgroup, 32 if depth <= 128 else 128), family.subgroup)
    down, strips, alignment = f.threads // _ACROSS, ceil_div(width, 4 * _ACROSS), math.gcd(width, 4)
    rows = 4 * ceil_div(depth, 4 * down)  # of a thread
    q, k, v = strided(f, site, "q", depth), strided(f, site, "k", depth), strided(f, site, "v", width)
    g, beta = f.buffer("g", "f32"), f.buffer("beta", "f32")
    runs, saves = f.buffer("run_list", "i32"), f.buffer("saves", "i32")
    states, out = f.buffer("states", "f32", alignment), f.buffer("out", site.dtype, alignment)

    with f.workgroup(f.value(f.size("runs")) * (site.heads * strips)) as tile:
        run, head = Run(f, runs.index, tile // (site.heads * strips)), tile // strips % site.heads
        top, column = f.thread // _ACROSS * rows, (tile % strips * _ACROSS + f.thread % _ACROSS) * 4

        def stored(slot: Value, row: int) -> Value:
            return ((slot * site.heads + head) * depth + top + row) * width

        def emit(token: Value, result: Value) -> None:
            with f.when(f.thread < _ACROSS):
                out.put((token * site.heads + head) * width, column, width, [result])

        def factors(name: str, token: Value) -> list[Value]:
            start = row_start(f, name, 0, head // (site.heads // site.key_heads), token)
            fours = {"q": q, "k": k}[name].run(start, top, None if rows * down == depth else depth, rows).fours()
            return [part for four in fours for part in f.parts(four)]

        for token in run.spare_tokens():
            emit(token, f.splat(0.0))
        is_old = (run.count > 0) & (run.slot > 0)
        loads = (states.run(stored(run.slot, n), column, width, 4, is_old & (top + n < depth)) for n in range(rows))
        state = [load.fours()[0] for load in loads]
        for token in f.range(run.first, run.end, 1, state):
            queries, keys, slot = factors("q", token), factors("k", token), saves.index(token)
            value = v.four(row_start(f, "v", 0, head, token), column, width)
            decay, rate = exp(g.load(token * site.heads + head)), beta.load(token * site.heads + head)
            sums = [f.splat(0.0)] * 3
            for x, y, row in zip(queries, keys, state, strict=True):
                pairs = f.vector([x, y, x, x]), f.vector([x, y, y, y])
                sums = [fma(x, row, sums[0]), fma(y, row, sums[1]), fma(*pairs, sums[2])]
            seen, recalled, products = (f.fold(each, Value.__add__, down, _ACROSS) for each in sums)
            *squares, overlap, _ = f.parts(products)
            query_scale, key_scale = (1 / sqrt(x + L2_EPSILON) if site.normalizes else f.scalar(1) for x in squares)
            correction = (value - recalled * (decay * key_scale)) * (rate * key_scale)
            emit(token, fma(overlap, correction, seen * decay) * (query_scale * depth**-0.5))
            state[:] = [fma(y, correction, row * decay) for y, row in zip(keys, state, strict=True)]
            with f.when(slot > 0):
                for n, row in enumerate(state):
                    with f.when(rows * down == depth or top + n < depth):
                        states.put(stored(slot, n), column, width, [row])

    config, steps = f"{4 * _ACROSS} columns for {f.threads} threads", TripCount(2, "tokens", 1)
    return f.finish("gated_delta_rule", config, lambda n: n["runs"] * (site.heads * strips), steps, results=2)
