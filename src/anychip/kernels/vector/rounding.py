"""Round a layer's inputs to int8, in the form that this processor's dot products read."""

from collections.abc import Iterator
from typing import Any

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Type, Value, at_least, at_most, fma, shuffle
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Declined,
    Launch,
    Sizes,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Rounding
from anychip.kernels.vector.packed import input_offset, inputs_per_word
from anychip.weights.packing import LARGEST, MIN_PEAK

_TASK_ELEMENTS = 1 << 14
_MAGIC = 1.5 * 2**23  # adding this rounds a small number, and leaves it in the lowest bits


@register(Rounding, "vector", supports=[FLOATS, "element=int8", "multipliers", "stage=scales|images"])
def rounding(site: Rounding, unit: VectorUnit) -> Launch | Declined:
    if not unit.integer_dot:
        return Declined("this processor has no int8 dot products")
    f, wide = Function(unit, site.sizes), inputs_per_word(unit) == 2
    by_row, lanes = site.stage == "rows", 2 * unit.lanes
    block = ceil_div(_TASK_ELEMENTS * (1 if by_row else 2), site.width)
    x = f.input("x", site.dtype).by(lanes)
    multipliers = f.input("multipliers", "f32").by(lanes) if site.multipliers else None
    block_scales = f.input("row_scales", "f32") if site.stage == "images" else None
    scales = f.result("f32")
    codes = None if site.stage == "scales" else f.scratch("i16" if wide else "i8")

    def read(top: Value, count: Index, carry: list[Value]) -> Iterator[tuple[Value, Value, Value | None]]:
        """A loop over some rows: where each vector is, its values and its mask."""
        if not by_row and lanes % site.width == 0:  # several rows in a vector
            factors = multipliers.by(site.width).load() if multipliers else None
            factors = None if factors is None else shuffle(factors, factors, [n % site.width for n in range(lanes)])
            for start, mask in f.vectors(count * site.width, lanes, carry):
                values = x.load(place := top * site.width + start, mask)
                yield place, values if factors is None else values * factors, mask
            return
        for row in f.range(top, top + count, carry=carry):
            for column, mask in f.vectors(site.width, lanes, carry):
                values = x.load(place := row * site.width + column, mask)
                yield place, values * multipliers.load(column, mask) if multipliers else values, mask

    def measure(top: Value, count: Index) -> Value:
        peak = [f.constant(0, Type("i32", lanes))]
        for _, values, _ in read(top, count, peak):
            peak[0] = _greater(peak[0], abs(values))
        return at_least(_greatest(peak[0]), MIN_PEAK) / LARGEST["int8"]

    def write(target: Buffer, top: Value, count: Index, inverse: Value) -> None:
        for place, values, mask in read(top, count, []):
            bits = fma(values, inverse, _MAGIC + input_offset(unit)).cast("bitcast", "i32")
            if wide:  # the even bytes of a word of weights come first
                bits = shuffle(bits, bits, [quad + n for quad in range(0, lanes, 4) for n in (0, 2, 1, 3)])
            target.store(place, bits.cast("trunci", target.dtype), mask)

    with f.task() as (number, image):
        first, rows = image * f.size("rows"), f.size("rows")
        top, count = first + number * block, at_most(rows - number * block, block)
        if codes is None:
            scales.store(first + number, measure(top, count))
        elif block_scales:
            peak = [f.constant(0, Type("i32", f.lanes))]
            for start, mask in f.vectors(ceil_div(rows, block), carry=peak):
                peak[0] = _greater(peak[0], block_scales.load(first + start, mask))
            scale = _greatest(peak[0])
            with f.when(number.equals(0)):
                scales.store(image, scale)
            write(codes, top, count, 1 / scale)
        else:
            for row in f.range(top, top + count):
                scales.store(row, scale := measure(row, 1))
                write(codes, row, 1, 1 / scale)

    def scratch(sizes: Sizes) -> Any:
        return sizes["images"] * sizes["rows"] * (site.width * (2 if wide else 1))

    def tasks(sizes: Sizes) -> tuple[Any, Any]:
        return ceil_div(sizes["rows"], block), sizes["images"]

    return f.launch("vector.rounding", f"blocks of {block} rows", tasks, scratch if codes else None)


def _greater(bits: Value, sizes: Value) -> Value:
    """The maximum, on bits.

    Floats that are not negative are in the order of their bits, with NaN on top, so that it is not lost.
    """
    return at_least(bits, sizes.cast("bitcast", "i32"))


def _greatest(bits: Value) -> Value:
    return bits.fold(at_least).cast("bitcast", "f32")
