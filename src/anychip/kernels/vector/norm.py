"""Layer norm and RMS norm. A row is read from memory once, and again from cache for each later pass."""

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.kahan import carry_all
from anychip.kernels.dsl.values import Value, at_least, at_most, fma, sqrt, where
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    EMPTY,
    Declined,
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Norm

BLOCK_ELEMENTS = 16384  # enough work to be worth handing to a thread
CHAINS = 4  # of additions, side by side, to hide their latency
_MAX_CHAIN = 256


@register(
    Norm, "vector", supports=[FLOATS, "centered=False", "weight=False", "bias=False", "wide_input", "wide_weights"]
)
def norm(site: Norm, unit: VectorUnit) -> Launch | Declined:
    if not site.width:
        return EMPTY
    f = Function(unit, site.sizes)
    x = f.input("x", "f32" if site.wide_input else site.dtype)
    weights = "f32" if site.wide_weights else site.dtype
    weight = f.input("weight", weights) if site.weight else None
    bias = f.input("bias", weights) if site.bias else None
    out = f.result(site.dtype)
    block = ceil_div(BLOCK_ELEMENTS, site.width)

    with f.task() as (number, _):
        top = number * block
        for row in f.range(top, at_most(top + block, f.size("rows"))):
            start = row * site.width
            mean, variance = _moments(f, x + start, site.width, None)
            if site.centered:
                # The second pass works on small numbers, so it also recovers what rounding took from the mean.
                error, squares = _moments(f, x + start, site.width, mean)
                variance = at_least(squares - error * error, 0)
            scale = 1 / sqrt(variance + site.epsilon)
            for column, mask in f.vectors(site.width):
                value = x.load(start + column, mask)
                if site.centered:
                    value = value - mean - error
                value *= scale
                if weight:
                    value *= weight.load(column, mask)
                if bias:
                    value += bias.load(column, mask)
                out.store(start + column, value, mask)

    return f.launch("vector.norm", f"{block} rows", lambda sizes: (ceil_div(sizes["rows"], block), 1))


def _moments(f: Function, row: Buffer, width: int, center: Value | None) -> tuple[Value, Value]:
    """The mean and the mean square of `row - center`. The compiler drops whichever is not used."""
    lanes = f.lanes * (CHAINS if width >= f.lanes * CHAINS else 1)
    long = width > _MAX_CHAIN * lanes
    sums = [f.splat(0, lanes)] * (4 if long else 2)  # in a long row, the high parts come first
    for column, mask in f.vectors(width, lanes, sums):
        value = row.by(lanes).load(column, mask)
        if center is not None:
            value = value - center if mask is None else where(mask, value - center, 0)
        lows = [sums[-2] + value, fma(value, value, sums[-1])]
        sums[:] = carry_all(sums[:2], lows) if long else lows
    return sums[0].sum() / width, sums[1].sum() / width
