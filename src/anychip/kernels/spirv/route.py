"""Routing, with a workgroup for each row. A thread ranks an expert by counting those that come before it."""

import math

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.routing import TAKEN, key_of
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Type, Value, at_least, at_most, where
from anychip.kernels.features import FLOATS, WEIGHINGS
from anychip.kernels.launch import Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Routing

_THREADS = 128


@register(Routing, "spirv", supports=[FLOATS, WEIGHINGS])
def route(site: Routing, family: Spirv) -> Launch:
    f = Shader(site.sizes, min(max(power_of_two(site.experts), family.subgroup), _THREADS), family.subgroup)
    scores, shares, chosen = f.buffer("scores", site.dtype), f.buffer("shares", "f32"), f.buffer("chosen", "i32")
    each = ceil_div(site.experts, f.threads)
    keys = f.shared(each * f.threads, False, "i32")

    with f.workgroup(f.size("rows")) as row:
        experts = [f.thread + n * f.threads for n in range(each)]
        loaded = [scores.load(row * site.experts + at_most(expert, site.experts - 1)) for expert in experts]
        values = [where(expert < site.experts, x, -math.inf) for expert, x in zip(experts, loaded, strict=True)]
        own = [where(expert < site.experts, key_of(x), TAKEN) for expert, x in zip(experts, loaded, strict=True)]
        for expert, key in zip(experts, own, strict=True):
            keys.store(expert, key)
        f.barrier()
        ranks = [f.constant(0, Type("i32"))] * each
        for other in f.range(0, site.experts, carry=ranks):
            theirs = keys.load(other)
            for n, (expert, key) in enumerate(zip(experts, own, strict=True)):
                ranks[n] = where((theirs > key) | (theirs.equals(key) & (other < expert)), ranks[n] + 1, ranks[n])
        if site.weighing != "scores":
            peak, total = f.scalar(-math.inf), f.scalar(0)
            for value in values:
                peak = at_least(peak, value)
            peak = f.fold(peak, at_least, f.threads)
            values = [exp(value - peak) for value in values]
            for value, rank in zip(values, ranks, strict=True):
                total += value if site.weighing == "softmax" else where(rank < site.slots, value, 0)
            total = f.fold(total, Value.__add__, f.threads)
            values = [value / total for value in values]
        for expert, value, rank in zip(experts, values, ranks, strict=True):
            with f.when(rank < site.slots):
                shares.store(place := row * site.slots + rank.cast("index_cast", "index"), value)
                chosen.store(place, expert.cast("index_cast", "i32"))
    return f.finish("route", "a workgroup for each row", lambda n: n["rows"], site.experts + 2, results=2)
