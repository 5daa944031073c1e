"""GEMV for decode: one or two rows times int4 weights, where unpacking is most of the work.

A code is only masked, and so counts 16 times too much for each place in its word. The inputs make up for that. Scales
and zeros are applied once for each group, to its sum.
"""

from collections.abc import Sequence
from functools import reduce

from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.values import Type, Value, at_most, fma
from anychip.kernels.vector.packed import DecodedPanels
from anychip.kernels.vector.panels import Slab

_PLACES = (0, 1, 2, 3, 4, 5, 6, 6)  # the last code is moved down, away from the sign
_CHAINS = 8  # independent sums that keep the multipliers busy


def add_products(
    panels: DecodedPanels, totals: list[Value], rows: Sequence[Buffer], slab: Slab, outputs: Sequence[Value], ahead: int
) -> None:
    """Add one slab's products to `totals`.

    `totals` has a vector for each row and output. Meanwhile the weights `ahead` outputs further on are fetched.
    """
    f, step, cells = panels.f, panels.step, len(totals)
    staged, copies = f.stack(len(rows) * step), max(min(_CHAINS, f.unit.registers // 4) // cells, 1)
    factors = f.constant([16.0 ** -_PLACES[n % 8] for n in range(step)], Type("f32", step))
    for start in f.range(0, slab.depth, step, totals):
        count, input_sums = at_most(f.value(slab.depth) - start, step), []
        for number, source in enumerate(rows):
            inputs = source.by(step).load(start, f.first_lanes(count, step) if panels.inputs % step else None)
            staged.store(number * step, inputs * factors)
            input_sums.append(inputs.sum())
        sums = [f.splat(0)] * (cells * copies)
        for first in f.range(0, count if panels.inputs % step else step, 8, sums):
            places = [panels.at(output, slab.first + start + first) for output in outputs]
            words = [place.load() ^ -0x77777778 for place in places]  # each code plus 8
            for place in places[:: max(16 // f.lanes, 1)]:
                place.prefetch(ahead * panels.inputs // 8)
            for n, place_in_word in enumerate(_PLACES):
                codes = [
                    ((word >> 4 if n == 7 else word) & 15 << 4 * place_in_word).cast("sitofp", "f32") for word in words
                ]
                for cell in range(cells):
                    mine, (row, column) = n % copies * cells + cell, divmod(cell, len(outputs))
                    sums[mine] = fma(staged[first + (row * step + n)], codes[column], sums[mine])
        for column, output in enumerate(outputs):
            scale, zero = panels.scale_and_zero(output, (slab.first + start) // panels.packing.group, ahead)
            for cell in range(column, cells, len(outputs)):
                centred = fma(-8 - zero, input_sums[cell // len(outputs)], reduce(Value.__add__, sums[cell::cells]))
                totals[cell] = fma(centred, scale, totals[cell])
