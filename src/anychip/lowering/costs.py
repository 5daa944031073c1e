"""The least that each launch must move and compute, against which a profile measures it."""

from collections.abc import Iterable, Sequence

from anychip.artifact.manifest import KernelCost
from anychip.core.dtypes import NUMPY
from anychip.core.shapes import Dim, TensorType, product
from anychip.kernels.loops.nest import LoopNest


def of_op(symbols: Iterable[str], tensors: Iterable[TensorType], operations: Dim, arithmetic: str) -> KernelCost:
    moved = _sum(product(kind.shape) * NUMPY[kind.dtype].itemsize for kind in tensors)
    return KernelCost(tuple(symbols), moved, _sum([operations]), arithmetic)


def of_nest(symbol: str, nest: LoopNest, inputs: Sequence[TensorType], results: Sequence[TensorType]) -> KernelCost:
    """An input counts whole, unless its loads reach fewer elements than it has."""
    moved = [product(kind.shape) * NUMPY[kind.dtype].itemsize for kind in results]
    for number, kind in enumerate(inputs):
        indices = [load.index for load in nest.loads if load.buffer == number]
        reached = [product(loop.extent for loop in index.loops) for index in indices]
        is_partial = sum(map(nest.estimate, reached)) < nest.estimate(whole := product(kind.shape))
        moved += [count * NUMPY[kind.dtype].itemsize for count in (reached if is_partial else [whole])]
    return KernelCost((symbol,), _sum(moved))


def _sum(terms: Iterable[Dim]) -> str:
    """As a formula. A size that a pass made up has no value in a profile, but needs a valid name."""
    terms = list(terms)
    known = sum(term for term in terms if isinstance(term, int))
    return " + ".join([*(str(term).replace("?", "unknown") for term in terms if not isinstance(term, int)), str(known)])
