"""Rotary position embedding. A task takes all the heads of a few positions, which share their sines and cosines."""

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import at_most, fma
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    EMPTY,
    Declined,
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Rotary

_TASK_ELEMENTS = 16384


@register(Rotary, "vector", supports=[FLOATS])
def rotary(site: Rotary, unit: VectorUnit) -> Launch | Declined:
    if not site.heads or not site.width:
        return EMPTY
    f = Function(unit, site.sizes)
    inputs, out = {name: f.input(name, site.dtype) for name in ("x", "cos", "sin")}, f.result(site.dtype)
    half, block = site.width // 2, ceil_div(_TASK_ELEMENTS, site.heads * site.width)

    with f.task() as (number, batch):
        for row in f.range(number * block, at_most((number + 1) * block, f.size("rows"))):
            for head in f.range(0, site.heads):
                x, cos, sin = (
                    buffer
                    + (f.size(f"{name}_offset") + batch * f.size(f"{name}_batch"))
                    + (head * f.size(f"{name}_head") + row * f.size(f"{name}_row"))
                    for name, buffer in inputs.items()
                )
                target = out + ((batch * site.heads + head) * f.size("rows") + row) * site.width
                for low, mask in f.vectors(half):
                    first, second, high = x.load(low, mask), x.load(low + half, mask), low + half
                    target.store(low, fma(-second, sin.load(low, mask), first * cos.load(low, mask)), mask)
                    target.store(high, fma(first, sin.load(high, mask), second * cos.load(high, mask)), mask)

    return f.launch("vector.rotary", f"{block} rows", lambda sizes: (ceil_div(sizes["rows"], block), sizes["batch"]))
