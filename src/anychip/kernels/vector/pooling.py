"""Max and average pooling."""

import math

from anychip.core.target import VectorUnit
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_least, where
from anychip.kernels.features import FLOATS, SLIDES
from anychip.kernels.launch import (
    EMPTY,
    Declined,
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Pooling
from anychip.kernels.vector.windows import Lines, Reduction


@register(Pooling, "vector", supports=[FLOATS, *SLIDES, "kind=max|mean"])
def pooling(site: Pooling, unit: VectorUnit) -> Launch | Declined:
    if not site.channels:
        return EMPTY
    f = Function(unit, site.sizes)
    x, out, taps = f.input("x", site.dtype), f.result(site.dtype), site.down.taps * site.across.taps

    def step(total: Value, pixel: Value, _: None) -> Value:
        return total + pixel if site.kind == "mean" else where(pixel.equals(pixel), at_least(total, pixel), pixel)

    def finish(pixel: Index, channel: Index, total: Value, mask: Value | None) -> None:
        out.store(pixel * site.channels + channel, total / taps if site.kind == "mean" else total, mask)

    reduction = Reduction(0 if site.kind == "mean" else -math.inf, lambda *_: None, step, finish)
    return Lines(f, site, x, reduction).launch("vector.pooling")
