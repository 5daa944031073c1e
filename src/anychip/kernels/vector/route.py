"""Routing. A task has some rows, and finds each row's best experts one after another."""

import math

from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.elementary import exp
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.routing import TAKEN, key_of
from anychip.kernels.dsl.values import Type, at_least, at_most, where
from anychip.kernels.features import FLOATS, WEIGHINGS
from anychip.kernels.launch import Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Routing

_ROWS = 32


@register(Routing, "vector", supports=[FLOATS, WEIGHINGS])
def route(site: Routing, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    scores, shares, chosen = f.input("scores", site.dtype), f.result("f32"), f.result("i32")
    width, integers = round_up(site.experts, f.lanes), Type("i32", f.lanes)
    keys = f.stack(width, "i32")

    with f.task() as (block, _):
        for row in f.range(block * _ROWS, at_most(block * _ROWS + _ROWS, f.size("rows"))):
            own, found = scores + row * site.experts, shares + row * site.slots
            for first, mask in f.vectors(site.experts):
                key = key_of(own.load(first, mask))
                keys.store(first, key if mask is None else where(mask, key, TAKEN))
            for slot in f.range(0, site.slots):
                best = [f.constant(TAKEN, integers), f.constant(width, integers)]  # each lane's key and expert
                for first in f.range(0, width, f.lanes, best):
                    better = (key := keys.load(first)) > best[0]
                    best[:] = where(better, key, best[0]), where(better, f.positions(first), best[1])
                expert = where(best[0].equals(best[0].fold(at_least)), best[1], width).fold(at_most)
                chosen.store(row * site.slots + slot, expert)
                found.store(slot, own[place := expert.cast("index_cast", "index")])
                keys.store(place, f.constant(TAKEN, Type("i32")))
            if site.weighing != "scores":
                peak, total = found[0], [f.splat(0)]
                terms, count = (own, site.experts) if site.weighing == "softmax" else (found, site.slots)
                for first, mask in f.vectors(count, carry=total):
                    score = terms.load(first, mask)
                    total[0] += exp((score if mask is None else where(mask, score, -math.inf)) - peak)
                for first, mask in f.vectors(site.slots):
                    found.store(first, exp(found.load(first, mask) - peak) / total[0].sum(), mask)
    return f.launch("vector.route", f"{_ROWS} rows to a task", lambda n: (ceil_div(n["rows"], _ROWS), 1))
