"""Register blocking: give each thread a block of a large GEMM's results, so that it reuses each value it loads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from anychip.lowering.codegen.code import Code, Scalar, Scope, Size
from anychip.lowering.codegen.elements import loop_of, maps
from anychip.lowering.codegen.reductions import Reductions, is_contraction, is_product

_MIN_TRIPS = 64  # in a shorter product, what follows it is most of the work
_MIN_SIZE = 32


def blocked_axes(reductions: Reductions, value: Any) -> list[int]:
    """An axis of `value` along which only the product's first operand varies, and one for the second."""
    scope, shape = Scope(1, uniform=False), value.type.shape
    found = reductions.first_needed(
        value, [Scalar(f"%i{n}", "index", scope, frozenset({n})) for n in range(len(shape))]
    )
    if found is None or not ((is_product(found[0]) and len(found[0].operands) == 3) or _unpacks(found[0])):
        return []
    generic, loops = found
    sizes = reductions.sizes(generic).values()
    if math.prod(size if isinstance(size, int) else _MIN_TRIPS for size in sizes) < _MIN_TRIPS:
        return []

    def varying(operand: int) -> set[int]:
        terms = (term for expression in maps(generic)[operand] for term in expression.split())
        indices = [loops.get(loop) for loop in map(loop_of, terms) if loop is not None]
        return {axis for index in indices if isinstance(index, Scalar) for axis in index.axes}

    large = {axis for axis, size in enumerate(shape) if size < 0 or size >= _MIN_SIZE}  # or dynamic
    own = [large & varying(0) - varying(1), large & varying(1) - varying(0)]
    return [max(axes) for axes in own if axes]


def _unpacks(generic: Any) -> bool:
    """A product with quantized weights: its operands are their words, and then an input for each code of a word."""
    kinds = [str(argument.type) for argument in generic.regions[0].blocks[0].arguments]
    return len(kinds) > 3 and kinds[0] == "i32" and kinds[-1] == "f32" and is_contraction(generic)


def block(
    code: Code, first: Sequence[Size], shape: Sequence[Size], spacings: Mapping[int, Size], side: int
) -> list[list[Size]]:
    """The indices of a thread's results. They lie far apart, so that neighbouring threads touch neighbouring memory.

    One that would be past the end repeats the first.
    """

    def along(axis: int) -> list[Size]:
        if axis not in spacings:
            return [first[axis]]
        others = [code.add(first[axis], code.multiply(spacings[axis], n)) for n in range(1, side)]
        return [first[axis], *(code.select(code.compare("ult", n, shape[axis]), n, first[axis]) for n in others)]

    return [list(indices) for indices in itertools.product(*map(along, range(len(shape))))]
