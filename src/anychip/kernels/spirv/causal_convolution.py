"""The causal convolution. A thread has four channels, of the opening of a run or of a block of tokens.

A run's opening is its tokens that read its old state. Only the thread that has those may replace that state.
"""

import math
from collections.abc import Callable
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.native import ACTIVATIONS
from anychip.kernels.dsl.runs import Run
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index, Type, Value, at_least, at_most, fma, where
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Launch, Sizes, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import CausalConvolution
from anychip.kernels.spirv.strides import strided

_THREADS, _TOKENS = 64, 8
_HALVINGS = 31  # the most in a search for a token's run


@register(CausalConvolution, "spirv", supports=[FLOATS, "dilation", "bias", "silu"])
def causal_convolution(site: CausalConvolution, family: Spirv) -> Launch:
    f, channels, reach = Shader(site.sizes, _THREADS, family.subgroup), site.channels, site.reach
    blocks, alignment = ceil_div(channels, 4 * _THREADS), math.gcd(channels, 4)
    x, weight = strided(f, site, "x", channels), f.buffer("weight", site.dtype)
    bias = f.buffer("bias", site.dtype) if site.bias else None
    runs, saves = f.buffer("run_list", "i32"), f.buffer("saves", "i32")
    states, out = f.buffer("states", site.dtype, alignment), f.buffer("out", site.dtype, alignment)
    count, tokens = f.value(f.size("runs")), f.value(f.size("tokens"))

    def workgroups(sizes: Sizes) -> Any:
        return (sizes["runs"] + ceil_div(sizes["tokens"], _TOKENS)) * blocks

    with f.workgroup(workgroups({"runs": count, "tokens": tokens})) as tile:
        piece, column = tile // blocks, (tile % blocks * _THREADS + f.thread) * 4
        own = [at_most(column + n, channels - 1) for n in range(4)]
        taps = [f.vector([weight.load(each * site.taps + tap) for each in own]) for tap in range(site.taps)]
        start = f.vector([bias.load(each) for each in own]) if bias else f.splat(0.0)

        def new(token: Value, wanted: Value | None = None) -> Value:
            return x.run(token * f.size("x_row") + f.size("x_offset"), column, channels, 4, wanted).fours()[0]

        def new_or_old(run: Run, token: Value) -> Value:
            is_old, row = token < run.first, run.slot * reach + token - run.first + reach
            return (
                new(token, ~is_old)
                + states.run(row * channels, column, channels, 4, is_old & (run.slot > 0)).fours()[0]
            )

        def save(read: Callable[[Value], Value], token: Value, slot: Value) -> None:
            for row, four in enumerate([read(token - distance) for distance in reversed(range(reach))]):
                states.put((slot * reach + row) * channels, column, channels, [four])

        def convolve(read: Callable[[Value], Value], run: Run, token: Value) -> None:
            total = start
            for distance, tap in zip(range(reach, -1, -site.dilation), taps, strict=True):
                total = fma(read(token - distance), tap, total)
            out.put(token * channels, column, channels, [ACTIVATIONS["silu"](total) if site.silu else total])
            with f.when(((slot := saves.index(token)) > 0) & ~slot.equals(run.slot)):
                save(read, token, slot)

        with f.when(piece < count):
            opened = Run(f, runs.index, piece)
            for token in f.range(opened.first, at_most(opened.end, opened.first + reach)):
                convolve(lambda each: new_or_old(opened, each), opened, token)
            found = [f.constant(-1, Type("i32"))]
            for token in f.range(opened.first + f.thread, opened.end, _THREADS, found):
                found[0] = where(saves.index(token).equals(opened.slot), token.cast("index_cast", "i32"), found[0])
            last = f.fold(found[0], at_least, _THREADS).cast("index_cast", "index")
            with f.when((opened.slot > 0) & (last > -1)):
                save(lambda each: new_or_old(opened, each), last, opened.slot)

        with f.when(~(piece < count)):
            top = (piece - count) * _TOKENS

            def has_begun(number: Index, token: Value) -> Value:
                run = Run(f, runs.index, at_most(f.value(number), count - 1))
                return (count > number) & (run.count > 0) & ~(run.first > token)

            bounds = [f.value(0), count]  # the latest run that has begun is among those
            for _ in f.range(0, _halvings(count), 1, bounds):
                below = has_begun(middle := (bounds[0] + bounds[1]) // 2, top)
                bounds[:] = where(below, middle, bounds[0]), where(below, bounds[1], middle)
            latest = bounds[:1]
            for token in f.range(top, at_most(top + _TOKENS, tokens), 1, latest):
                latest[0] = where(has_begun(latest[0] + 1, token), latest[0] + 1, latest[0])
                run = Run(f, runs.index, latest[0])
                with f.when((token < run.first) | ~(token < run.end)):
                    out.put(token * channels, column, channels, [f.splat(0.0)])
                with f.when(~(token < run.first + reach) & (token < run.end)):
                    convolve(new, run, token)

    steps = TripCount(reach + _TOKENS + _HALVINGS + 5, "tokens", 1, _THREADS)
    return f.finish("causal_convolution", f"{_TOKENS} tokens x {4 * _THREADS} channels", workgroups, steps, results=2)


def _halvings(count: Value) -> Value:
    """Enough to bring `count` down to one: the bits of `count - 1`, from its exponent as a float."""
    bits = (count - 1).cast("index_cast", "i32").cast("sitofp", "f32").cast("bitcast", "i32")
    return at_least((bits >> 23) - 126, 0).cast("index_cast", "index")
