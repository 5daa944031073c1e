"""Sums that are too long for one chain of additions, whose rounding errors grow with its length."""

import math
from collections.abc import Sequence
from typing import Any

from anychip.lowering.codegen.code import Code, Scalar
from anychip.lowering.codegen.elements import is_by_product, maps, producer, reduced_loops

MAX_CHAIN = 128  # additions
MAX_MATMUL_CHAIN = 4096  # of two matrices, which PyTorch's libraries add up in long chains too
_INFINITY = {"f32": "0x7F800000", "f64": "0x7FF0000000000000"}


def addition(generic: Any, result: int) -> Any:
    """The op that adds a term to this result at each step, if the result is a sum of floats."""
    block = generic.regions[0].blocks[0]
    *_, last = block.operations
    total, merge = list(block.arguments)[result - len(generic.results)], producer(last.operands[result])
    if (
        merge is None
        or merge.name != "arith.addf"
        or str(total.type) not in _INFINITY
        or total not in [*merge.operands]
    ):
        return None
    return merge if len(list(total.uses)) == len(list(merge.result.uses)) == 1 else None


def extents(generic: Any) -> list[float]:
    """The size of each loop. A dynamic one is infinite."""
    sizes = [math.inf] * len(generic.attributes["iterator_types"])
    for operand, axes in zip(generic.operands, maps(generic), strict=True):
        for loop in range(len(sizes)):
            if f"d{loop}" in axes and (size := operand.type.shape[axes.index(f"d{loop}")]) >= 0:
                sizes[loop] = size
    return sizes


def terms(generic: Any) -> float:
    sizes = extents(generic)
    return math.prod(sizes[loop] for loop in reduced_loops(generic))


def multiplies_matrices(generic: Any) -> bool:
    """Whether every input is read for several results, so that the arithmetic takes longer than the reading."""
    sizes = extents(generic)
    parallel = {f"d{loop}" for loop, size in enumerate(sizes) if size > 1 and loop not in reduced_loops(generic)}
    inputs = maps(generic)[: -len(generic.results)]
    return len(inputs) > 1 and all(parallel - set(axes) for axes in inputs)


def long_sums(generic: Any) -> list[int]:
    """The results that need more than one chain."""
    if not reduced_loops(generic):
        return []
    if not terms(generic) > (MAX_MATMUL_CHAIN if multiplies_matrices(generic) else MAX_CHAIN):
        return []
    return [n for n in range(len(generic.results)) if addition(generic, n) and not is_by_product(generic, n)]


def is_long_scan(scan: Any) -> bool:
    kind, first = scan.operands[0].type, next(iter(scan.regions[0].blocks[0].operations)).operation
    size = kind.shape[scan.attributes["dimension"].value]
    return first.name == "arith.addf" and str(kind.element_type) in _INFINITY and not 0 <= size <= MAX_CHAIN


def carry(code: Code, high: Scalar, low: Scalar) -> tuple[Scalar, Scalar]:
    """Kahan's summation: terms are added to `low`, and this moves into `high` as much of that as it can hold."""
    kind = high.type
    total = code.op("arith.addf", kind, high, low)
    moved = code.op("arith.subf", kind, total, high)
    size, limit = code.op("math.absf", kind, total), code.emit(f"arith.constant {_INFINITY[kind]} : {kind}", [kind], [])
    (finite,) = code.emit(f"arith.cmpf olt, {size.name}, {limit[0].name} : {kind}", ["i1"], [size])
    return total, code.select(finite, code.op("arith.subf", kind, low, moved), code.constant(0, kind))


def pairwise(code: Code, combiner: str, values: Sequence[Scalar]) -> Scalar:
    if len(values) == 1:
        return values[0]
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return code.op(combiner, values[0].type, *(pairwise(code, combiner, half) for half in halves))
