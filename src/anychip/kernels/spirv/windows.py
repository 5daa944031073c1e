"""Pooling and depthwise convolutions, with a thread for four channels of a pixel."""

import math
from collections.abc import Callable
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.pointwise import OPS
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index, Value, fma, where
from anychip.kernels.features import FLOATS, SLIDES
from anychip.kernels.launch import Declined, Launch, Sizes, is_long
from anychip.kernels.registry import register
from anychip.kernels.sites import Convolution, Pooling
from anychip.kernels.spirv.products import Epilogue, SizesOf
from anychip.weights.layouts import Layout

_THREADS, _MAX_UNROLLED = 128, 7


def count_pixels(sizes: Sizes) -> Any:
    return sizes["batch"] * sizes["out_height"] * sizes["out_width"]


def window(f: Shader, site: Convolution | Pooling, pixel: Value) -> Callable[[Index, Index], tuple[Value, Value]]:
    """The window of a result's pixel. For a tap, it gives where that pixel starts, and whether it is in the image."""
    height, width, out_height, out_width = map(f.size, ("height", "width", "out_height", "out_width"))
    top = pixel // out_width % out_height * site.down.stride - site.down.padding
    left = pixel % out_width * site.across.stride - site.across.padding
    corner = ((pixel // out_width // out_height * height + top) * width + left) * site.channels

    def tap(down: Index, across: Index) -> tuple[Value, Value]:
        y, x = down * site.down.dilation, across * site.across.dilation
        inside = (top + y > -1) & (top + y < height) & (left + x > -1) & (left + x < width)
        return corner + (y * width + x) * site.channels, inside

    return tap


@register(Pooling, "spirv", supports=[FLOATS, *SLIDES, "kind=max|mean"])
def windows(site: Convolution | Pooling, _: Spirv) -> Launch | Declined:
    down, across, channels = site.down.taps, site.across.taps, site.channels
    if is_long(down * across, "f32"):
        return Declined(f"a window of {down * across} pixels is too large for one thread")
    f, lanes, vectors = Shader(site.sizes, _THREADS), math.gcd(channels, 4), ceil_div(channels, 4)
    x, greatest = f.buffer("x", site.dtype, lanes), isinstance(site, Pooling) and site.kind == "max"
    weight = f.buffer("weight", site.dtype, lanes) if isinstance(site, Convolution) else None
    out = Epilogue(f, site, lanes) if isinstance(site, Convolution) else f.buffer("out", site.dtype, lanes)
    count, unrolled = count_pixels(SizesOf(f)) * vectors, across if across <= _MAX_UNROLLED else 1

    with f.workgroup(ceil_div(count, _THREADS)) as group, f.when((number := group * _THREADS + f.thread) < count):
        pixel, channel = number // vectors, number % vectors * 4
        tap, total = window(f, site, pixel), [f.splat(-math.inf if greatest else 0.0)]
        for row in f.range(0, down, 1, total):
            for first in f.range(0, across, unrolled, total):
                for column in (first + n for n in range(unrolled)):
                    start, inside = tap(row, column)
                    (four,) = x.run(start, channel, channels, 4, inside).fours()
                    if weight:
                        total[0] = fma(
                            four, weight.four((row * across + column) * channels, channel, channels), total[0]
                        )
                    elif greatest:
                        four = f.vector([where(inside, part, -math.inf) for part in f.parts(four)])
                        total[0] = OPS["maximum"](total[0], four)
                    else:
                        total[0] += four
        if isinstance(out, Epilogue):
            out.put(pixel, 0, channel, channels, total)
        else:
            out.put(pixel * channels, channel, channels, total if greatest else [total[0] / (down * across)])

    kind, steps = site.kind if isinstance(site, Pooling) else "depthwise", (down + 1) * (across // unrolled + 2)
    launch = f.finish("windows", kind, lambda n: ceil_div(count_pixels(n) * vectors, _THREADS), steps)
    return replace(launch, layouts={"weight": Layout(panel=channels)}) if weight else launch
