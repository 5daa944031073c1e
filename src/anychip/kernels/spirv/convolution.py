"""Convolutions as implicit GEMMs: a row for each pixel, a batch item for each group, and taps as depth."""

import math

from anychip.core.records import replace
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory, Run
from anychip.kernels.dsl.values import Value, at_most, where
from anychip.kernels.features import FLOATS, PACKINGS, SLIDES
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Convolution
from anychip.kernels.spirv.codes import PackedMatrix
from anychip.kernels.spirv.gemm import bands, gemm, row_limit
from anychip.kernels.spirv.products import EPILOGUES, Epilogue, Finish, Line, Product, Side, SizesOf, dense, known
from anychip.kernels.spirv.strides import alignment
from anychip.kernels.spirv.windows import count_pixels, window, windows
from anychip.weights.layouts import Layout

_FEATURES = (FLOATS, *SLIDES, *EPILOGUES, *PACKINGS, "groups", "residual_first", "unpadded")


def _is_depthwise(site: Convolution) -> bool:
    return site.groups == site.channels == site.outputs and not site.packing


def _bands(site: Convolution, family: Spirv) -> list[Convolution]:
    if _is_depthwise(site) or known(count_pixels, site.sizes):
        return []
    least = count_pixels({name: alignment(size) for name, size in site.sizes.items()})
    return [replace(site, band=band) for band in bands([row_limit(_product(site), family)], least)]


@register(Convolution, "spirv", supports=_FEATURES, split=_bands)
def convolution(site: Convolution, family: Spirv) -> Launch | Declined:
    if _is_depthwise(site):
        return windows(site, family)
    launch = gemm(_product(site), family, site.band)
    return launch if site.packing else replace(launch, layouts={"weight": Layout(panel=1)})


def _product(site: Convolution) -> Product:
    channels, outputs = site.channels // site.groups, site.outputs // site.groups
    depth = site.down.taps * site.across.taps * channels

    def bind(f: Shader, width: int) -> tuple[Side, Side, Finish]:
        x, pixels = f.buffer("x", site.dtype, math.gcd(channels, width)), count_pixels(SizesOf(f))
        if site.pointwise:
            left = dense(x, lambda _: 0, channels, pixels, depth, width)
        else:
            left = Side(lambda group, pixel: _patch(f, site, x, group, at_most(pixel, pixels - 1), width))
        if packed := site.packing and PackedMatrix(f, site.packing, depth):
            right = packed.side(outputs, width, site.dtype)
        else:
            weight = f.buffer("weight", site.dtype, math.gcd(depth, width))
            right = dense(weight, lambda group: group * (outputs * depth), depth, outputs, depth, width)
        epilogue = Epilogue(f, site, math.gcd(outputs, width))

        def finish(group: Value, pixel: Value, column: Value, sums: list[Value]) -> None:
            sums = packed.scaled(group * outputs, column, outputs, sums) if packed else sums
            epilogue.put(pixel, group * outputs, column, outputs, sums)

        return left, right, finish

    return Product(
        "convolution",
        site.dtype,
        site.sizes,
        lambda _: site.groups,
        count_pixels,
        lambda _: outputs,
        depth,
        bind,
        bool(site.packing),
    )


def _patch(f: Shader, site: Convolution, x: Memory, group: Value, pixel: Value, width: int) -> Line:
    """The inputs of one pixel of the result. Each item of a run lies in one tap."""
    tap, channels, across = window(f, site, pixel), site.channels // site.groups, site.across.taps

    def located(depth: Value) -> tuple[Value, Value]:
        start, inside = tap(depth // (channels * across), depth // channels % across)
        return start + group * channels + depth % channels, inside & (depth < site.down.taps * across * channels)

    def run(first: Value) -> Run:
        places = [located(first + n) for n in range(0, width, x.lanes)]
        if x.aligned:
            runs = [x.run(0, place, None, x.lanes, inside) for place, inside in places]
            return runs[0] if len(runs) == 1 else Run(lambda: [four for each in runs for four in each.fours()])
        loaded = [(x.load(where(inside, place, 0)), inside) for place, inside in places]

        def fours() -> list[Value]:
            values = [where(inside, value, 0.0) for value, inside in loaded]
            return [f.vector(values[n : n + 4]) for n in range(0, width, 4)]

        return Run(fours)

    return run
